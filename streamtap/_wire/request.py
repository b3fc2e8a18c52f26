"""The little that the pipeline needs to know of a request."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from .._core.deltas import Fault
from .._core.errors import UsageError
from .._core.findings import REQUEST_UNREADABLE
from .._core.json import Unreadable, loads
from .._core.limits import MAX_TOKEN_ID
from .._core.packed import TokenIds
from .conversation.fingerprint import ReadConversation, read_conversation
from .dialects import DIALECTS, REQUEST_FIELDS
from .sampling import adapter_of, read_settings

_EMBEDDING_FIELDS = ("prompt_embeds", "input_embeds")
_PROMPT_FIELDS = (*REQUEST_FIELDS.prompt, *REQUEST_FIELDS.conversation, *_EMBEDDING_FIELDS)


class Request:
    """A request body. An unparsable one is a finding, as a proxy does not choose its input."""

    def __init__(self, body: Mapping[str, Any] | bytes | str | None) -> None:
        self.faults: list[Fault] = []
        self.body = None if body is None else self._parse(body)
        fields = self.body or {}
        self.sampling = read_settings(fields)
        self._by_prompt = _settings_by_prompt(fields)
        self._adapter = adapter_of(fields)
        self.model = self.with_adapter(m if isinstance(m := fields.get("model"), str) else None)
        self.echo = bool(fields.get("echo"))
        self.prompts = _number_of_prompts(fields)
        self.has_embeddings = any(fields.get(name) for name in _EMBEDDING_FIELDS)
        first = self.sampling | self._by_prompt[0] if self._by_prompt else self.sampling
        samples = first.get("n") or first.get("candidateCount") or first.get("n_cmpl")
        self.samples = samples if isinstance(samples, int) and samples > 1 else 1

    @classmethod
    def of(cls, body: "Mapping[str, Any] | bytes | str | Request | None") -> "Request":
        """Steering hands on the request that it has read, so that nobody reads it twice."""
        return body if isinstance(body, Request) else cls(body)

    @cached_property
    def conversation(self) -> ReadConversation | None:
        return None if self.body is None else read_conversation(self.body)

    def with_adapter(self, model: str | None) -> str | None:
        """The name of what sampled. An engine echoes the base's, whichever adapter it used."""
        if self._adapter is None or (model or "").endswith(f":{self._adapter}"):
            return model
        return f"{model or ''}:{self._adapter}"  # as SGLang itself names an adapter

    def own_settings(self, choice_index: int) -> dict[str, Any] | None:
        """The settings of this choice's prompt, if the request gave some for each."""
        prompt = choice_index // self.samples
        return self._by_prompt[prompt] if prompt < len(self._by_prompt) else None

    def sent_ids(self, dialect: str | None) -> list[TokenIds | None]:
        """Each prompt's ids, where it was sent as ids that `dialect` reads, and in no other form.

        Beside messages or text, nothing shows which of the two the server used.
        """
        fields = self.body or {}
        given = [name for name in _PROMPT_FIELDS if fields.get(name) not in (None, "", [])]
        shape = next((d.request for d in DIALECTS if d.name == dialect), REQUEST_FIELDS)
        if len(given) != 1 or given[0] not in shape.prompt_ids:
            return []
        sent = fields[given[0]]
        is_batch = isinstance(sent, list) and not any(isinstance(p, int) for p in sent)
        return list(map(_as_ids, sent if is_batch else [sent]))

    def _parse(self, body: object) -> Mapping[str, Any] | None:
        if isinstance(body, Mapping):
            # Agents append the reply to the very list they sent, often before the capture ends.
            return {k: list(v) if isinstance(v, list) else v for k, v in body.items()}
        if not isinstance(body, bytes | bytearray | memoryview | str):
            raise UsageError(f"request must be a dict or JSON bytes, not {type(body).__name__}")
        try:
            parsed = loads(body if isinstance(body, str) else bytes(body)) if body else None
            if parsed is not None and not isinstance(parsed, dict):
                raise Unreadable("it is not a JSON object")
        except Unreadable as reason:
            self.faults.append(REQUEST_UNREADABLE.fault(f"The request is unreadable: {reason}"))
            return None
        return parsed


def _settings_by_prompt(fields: Mapping[str, Any]) -> list[dict[str, Any]]:
    """SGLang takes a list of settings, one for each prompt of a batch."""
    each = fields.get("sampling_params")
    if not isinstance(each, list):
        return []
    return [read_settings(own) if isinstance(own, Mapping) else {} for own in each]


def _as_ids(prompt: object) -> TokenIds | None:
    if not isinstance(prompt, list | tuple | TokenIds) or set(map(type, prompt)) != {int}:
        return None
    return TokenIds(prompt) if min(prompt) >= 0 and max(prompt) <= MAX_TOKEN_ID else None


def _number_of_prompts(fields: Mapping[str, Any]) -> int:
    for name in REQUEST_FIELDS.prompt:
        batch = fields.get(name)
        # A list with an integer in it is one prompt, given as ids.
        if isinstance(batch, list) and batch and not any(isinstance(p, int) for p in batch):
            return len(batch)
    return 1
