"""The prompt side of a reply: its ids, its count, and its logprobs where they were echoed."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from ..._core.deltas import Fault
from ..._core.findings import ECHO_UNRESOLVED, PROMPT_COUNT_MISMATCH, PROMPT_INVENTED
from ..._core.packed import Logprobs, TokenIds
from ..._wire.request import Request
from .._reply import Reply, ReplyChoice
from .ids import Scores


class Prompts:
    def __init__(self, reply: Reply, request: Request) -> None:
        self._reply = reply
        self._request = request
        self._for_all = _packed(reply._snapshots.get("prompt_token_ids"))
        self._ids = {choice.index: self._ids_of(choice) for choice in reply.choices}
        if reply.choices and all(ids is None for ids in self._ids.values()):
            self._ids |= self._sent_and_counted()

    def _sent_and_counted(self) -> dict[int, TokenIds | None]:
        """The ids of the request, where the server's count shows that it added and cut nothing."""
        sent, samples = self._request.sent_ids(self._reply.dialect), self._request.samples
        if self._reply.choices[-1].index >= len(sent) * samples:
            return {}  # then an index does not say which prompt a choice answers
        total = self._reply._total and self._reply._total.prompt_tokens
        total_agrees = None not in sent and total == sum(len(ids or ()) for ids in sent)
        taken = {}
        for choice in self._reply.choices:
            ids, count = sent[choice.index // samples], _own_count(choice)
            agrees = total_agrees if count is None else count == len(ids or ())
            if agrees and "context_cut" not in choice._snapshots:
                taken[choice.index] = ids
        return taken

    def _are_invented(self, ids: TokenIds | None) -> bool:
        """Embeddings have no ids, so servers make some up. vLLM's are zeros."""
        if ids is None or self._request.body is not None:
            return ids is not None and self._request.has_embeddings
        return len(ids) > 1 and not any(ids)

    def _ids_of(self, choice: ReplyChoice) -> TokenIds | None:
        if "prompt_token_ids" not in choice._snapshots:
            return self._for_all
        own = _packed(choice._snapshots["prompt_token_ids"])
        return self._for_all if own == self._for_all else own  # equal prompts share their memory

    def ids(self, choice: ReplyChoice) -> TokenIds | None:
        ids = self._ids[choice.index]
        return None if self._are_invented(ids) else ids

    def own_settings(self, choice: ReplyChoice) -> dict[str, Any] | None:
        return self._request.own_settings(choice.index)

    def shared_ids(self) -> TokenIds | None:
        first, *others = self._ids.values() or [self._for_all]
        shared = all(other is first or other == first for other in others)
        return first if shared and not self._are_invented(first) else None

    def count(self) -> int | None:
        """The server's count of prompt tokens, with each distinct prompt once."""
        if (total := self._reply._total) is not None and total.prompt_tokens is not None:
            return total.prompt_tokens
        counts = {
            self._identity(choice, count): count
            for choice in self._reply.choices
            if (count := _own_count(choice)) is not None
        }
        return sum(counts.values()) if counts else None

    def _identity(self, choice: ReplyChoice, count: int) -> Hashable:
        """What tells this choice's prompt from the others."""
        if self._request.prompts > 1:
            return choice.index // self._request.samples
        ids = self._ids[choice.index]
        return count if ids is None else ids.tobytes()

    def check(self) -> Iterator[Fault]:
        choices = self._reply.choices
        for index, ids in self._ids.items():
            if self._are_invented(ids):
                yield PROMPT_INVENTED.fault("The prompt ids only stand for embeddings", index)
        counted = [(c, n) for c in choices if (n := _own_count(c)) is not None]
        for choice, count in counted:
            if (ids := self.ids(choice)) is not None and len(ids) != count:
                yield _mismatch(len(ids), count, choice.index)
        total = self.count()
        if counted or total is None or any(self.ids(choice) is None for choice in choices):
            return
        sizes = {self._identity(c, 0): len(self.ids(c) or ()) for c in choices}
        size = sum(sizes.values()) if choices else len(self._for_all or ())
        if size != total and (choices or self._for_all is not None):
            yield _mismatch(size, total, None)

    def split_echo(
        self, choice: ReplyChoice, scores: Scores | None
    ) -> tuple[Logprobs | None, Scores | None, list[Fault]]:
        """Part the prompt's logprobs from those of the sampled tokens, if `echo` joined them."""
        if scores is None or not self._echoes(choice, scores):
            whole = choice._snapshots.get("prompt_logprobs")
            whole = self._reply._snapshots.get("prompt_logprobs") if whole is None else whole
            return None if whole is None else Logprobs(whole), scores, []
        size = self._length(choice)
        if size is None or size > len(scores.logprobs):
            what = "The logprobs begin with those of a prompt of unknown length, so none were kept"
            return None, None, [ECHO_UNRESOLVED.fault(what, choice.index)]
        return scores.logprobs[:size], scores.after(size), []

    def _echoes(self, choice: ReplyChoice, scores: Scores) -> bool:
        if not choice._snapshots.get("may_echo_prompt"):
            return False
        if self._request.body is not None:
            return self._request.echo
        # A null first logprob can also be a sampled token's. Then there is one for each token.
        if choice._tokens.ids is not None:
            return len(scores.logprobs) != len(choice._tokens.ids) or choice._tokens.out_of_step
        count = choice._tokens.count or self._reply._total
        return count is None or len(scores.logprobs) != count.completion_tokens

    def _length(self, choice: ReplyChoice) -> int | None:
        if (ids := self._ids[choice.index]) is not None:
            return len(ids)
        if (count := _own_count(choice)) is not None:
            return count
        known_single = self._request.body is not None and self._request.prompts == 1
        return self.count() if known_single or len(self._reply.choices) == 1 else None


def _packed(ids: Sequence[int] | None) -> TokenIds | None:
    return ids if isinstance(ids, TokenIds | None) else TokenIds(ids)


def _own_count(choice: ReplyChoice) -> int | None:
    return choice._tokens.count.prompt_tokens if choice._tokens.count else None


def _mismatch(size: int, count: int, index: int | None) -> Fault:
    what = f"The server counted {count} prompt tokens but sent {size} prompt ids"
    return PROMPT_COUNT_MISMATCH.fault(what, index)
