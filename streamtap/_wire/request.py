"""The little that the pipeline needs to know of a request."""

from collections.abc import Mapping
from typing import Any

from .._core.deltas import Fault
from .._core.errors import UsageError
from .._core.findings import REQUEST_UNREADABLE
from .._core.json import Unreadable, loads

# Where the dialects nest their sampling settings.
_SECTIONS = ("sampling_params", "options", "generationConfig", "generation_config")
_SETTINGS = frozenset(
    {
        *("temperature", "top_p", "top_k", "min_p", "typical_p", "seed", "n"),
        *("presence_penalty", "frequency_penalty", "repetition_penalty", "repeat_penalty"),
        *("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens"),
        *("min_tokens", "n_predict", "num_predict", "ignore_eos"),
        *("topP", "topK", "candidateCount", "maxOutputTokens"),
    }
)


class Request:
    """A request body. An unparsable one is a finding, as a proxy does not choose its input."""

    def __init__(self, body: Mapping[str, Any] | bytes | str | None) -> None:
        self.faults: list[Fault] = []
        self.body = None if body is None else self._parse(body)
        fields = self.body or {}
        self.sampling = _sampling(fields)
        self.model = model if isinstance(model := fields.get("model"), str) else None
        self.echo = bool(fields.get("echo"))
        self.prompts = _number_of_prompts(fields)
        samples = self.sampling.get("n", self.sampling.get("candidateCount"))
        self.samples = samples if isinstance(samples, int) and samples > 1 else 1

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


def _sampling(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Numbers and switches only: a string could be content, which is never stored unasked."""
    sections = [fields, *(fields.get(name) for name in _SECTIONS)]
    return {
        name: value
        for section in sections
        if isinstance(section, Mapping)
        for name, value in section.items()
        if name in _SETTINGS and type(value) in (int, float, bool)
    }


def _number_of_prompts(fields: Mapping[str, Any]) -> int:
    for name in ("prompt", "text", "input_ids"):
        batch = fields.get(name)
        # A list with an integer in it is one prompt, given as ids.
        if isinstance(batch, list) and batch and not any(isinstance(p, int) for p in batch):
            return len(batch)
    return 1
