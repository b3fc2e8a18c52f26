"""What a server did not do for a steered call, with the remedy for that very server.

No engine refuses a flag that it lacks, and routers drop fields without a word. So each reply is
compared with what was asked. None of this makes the captured ids any less exact.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from .._core.findings import FindingKind
from .._core.packed import TokenIds
from .._core.record import Finding, Record
from .knowledge import Knowledge
from .needs import Steps
from .trials import Build
from .written_ids import WrittenIds

STEERING_FAILED = FindingKind(
    "steering_failed", "The request went as it was. This is a bug in streamtap: report it."
)
ENGINE_UNKNOWN = FindingKind(
    "engine_unknown", "The request went as it was. Name the engine with `ask`."
)
FLAGS_REFUSED = FindingKind(
    "flags_refused", "The request went as it was. `streamtap probe` shows what the server takes."
)
FLAGS_IGNORED = FindingKind("flags_ignored", "Until then, no call can be trained on.")
IDS_IGNORED = FindingKind("ids_ignored", "Until then, a rollout splits wherever it drifts.")
NOT_THROUGH_CHAT = FindingKind(
    "not_through_chat", "It stayed on its own route, which lacks ids or logprobs."
)
PROMPT_CHANGED = FindingKind(
    "prompt_changed", "The record has the prompt that the model saw, which is true to train on."
)

_VLLM_TAKES_IDS, _VLLM_NEEDS_FLAG = (0, 33), (0, 36)
_SGLANG_GIVES_IDS = (0, 5, 15)
_A_ROUTER = "A router before the engine has probably dropped the fields. Call the engine itself"


_LASTING = (
    ENGINE_UNKNOWN,
    FLAGS_REFUSED,
    FLAGS_IGNORED,
    IDS_IGNORED,
    NOT_THROUGH_CHAT,
    PROMPT_CHANGED,
)
OF_THE_SERVER = frozenset(kind.code for kind in _LASTING)
"""The findings that every such call will have until someone acts, and so are also logged once."""


def if_accepted(finding: Finding) -> Callable[[Record], Record]:
    """Adds what an attempt has given up. If it is refused even so, the fault was the caller's."""
    return lambda record: _adding(record, [finding] if record.http_status == 200 else [])


def _adding(record: Record, findings: list[Finding]) -> Record:
    return replace(record, findings=(*record.findings, *findings)) if findings else record


class ReplyCheck(NamedTuple):
    """Compares a record with what its attempt asked for, and names the cause of a difference."""

    engine: str
    build: Build
    behind_sglang_router: bool
    expects_ids: bool = True
    supplied_ids: TokenIds | None = None
    rendered_ids: WrittenIds | None = None
    """The prompt that the caller's own API renders, for a call that goes through Chat."""

    @classmethod
    def of(cls, engine: str, known: Knowledge) -> Steps["ReplyCheck"]:
        """What it needs is found out before the call, as nothing can be asked during it."""
        if engine not in ("vllm", "sglang"):
            return cls(engine, Build(), behind_sglang_router=False)
        owners = {model.owner for model in (yield from known.models()).values()}
        build = yield from known.build(engine)
        return cls(engine, build, behind_sglang_router=owners == {"local"})

    def review(self, record: Record) -> Record:
        has_reply = record.status == "complete" and record.choices
        return _adding(record, list(self._findings(record))) if has_reply else record

    def _findings(self, record: Record) -> Iterator[Finding]:
        prompt = record.prompt_token_ids
        if self.expects_ids and prompt is None and not any(c.token_ids for c in record.choices):
            yield FLAGS_IGNORED.finding(f"The reply has no token ids. {self.why_no_ids()}")
        if prompt is None or prompt == self.supplied_ids:
            return
        if self.supplied_ids is not None:
            yield IDS_IGNORED.finding(f"The supplied ids were not used. {self.why_ignored()}")
        if self.rendered_ids is not None and not self.rendered_ids.are(prompt):
            what = "Chat rendered another prompt than the caller's API, whose ids were not used"
            yield PROMPT_CHANGED.finding(f"{what}. {self.why_ignored()}")

    def why_no_ids(self) -> str:
        if self.behind_sglang_router:
            return "sglang-router drops the flags that ask for them. Call the engine itself"
        if self.engine == "sglang" and self._is_before(_SGLANG_GIVES_IDS):
            return f"SGLang {self._version} sends none on Chat. Upgrade it to 0.5.15 or later"
        if self.engine == "sglang" and self.build.version is None:
            return f"SGLang sends none on Chat before 0.5.15. If it is later: {_A_ROUTER}"
        return _A_ROUTER

    def why_ignored(self) -> str:
        if self.engine != "vllm":
            return _A_ROUTER
        if self.build.version is None:
            return (
                "Start vLLM 0.36 or later with --enable-prompt-token-ids. One before 0.33 takes "
                "none, and a router may drop them"
            )
        if self._is_before(_VLLM_TAKES_IDS):
            return f"vLLM {self._version} takes none. Upgrade it to 0.33 or later"
        if self._is_before(_VLLM_NEEDS_FLAG):
            return _A_ROUTER
        return f"Start vLLM {self._version} with --enable-prompt-token-ids"

    def _is_before(self, version: tuple[int, ...]) -> bool:
        return self.build.version is not None and self.build.version < version

    @property
    def _version(self) -> str:
        return ".".join(map(str, self.build.version or ()))
