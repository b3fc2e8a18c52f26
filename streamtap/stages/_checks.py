"""Checks what a user's dialect or stage hands over, as nothing else holds it to the types.

Left alone, a wrong value does its harm far from its cause. A number for `response_id` is written
to a sink, and then makes every read of that sink fail.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from .._core.deltas import Delta, End, Fault, Snapshot
from .._core.digests import Conversation
from .._core.errors import UsageError
from .._core.limits import MAX_CHOICES
from .._core.packed import Packed
from .._core.record import Record, RoutedExperts, SamplingMask, ServerError, TokenId, WeightSpan

_OF_PROMPT = {"prompt_token_ids": list[TokenId], "prompt_logprobs": list[float]}
_OF_REPLY = {"response_id": str, "model": str, "engine": str, "error": ServerError}
_OF_CHOICE = {
    "finish_reason": str,
    "stop_string": str,
    "text": str,
    "token_ids": list[TokenId],
    "logprobs": list[float],
    "weight_versions": tuple[WeightSpan, ...],
    "routed_experts": RoutedExperts,
    "sampling_mask": SamplingMask,
}


def checked_deltas(given: object) -> list[Delta]:
    """What a user's dialect returned, less the snapshots of `None`, which say nothing.

    So a dialect may give `Snapshot("finish_reason", payload.get("finish"), 0)` for every event.
    """
    if not isinstance(given, list):
        raise UsageError(f"a dialect must return a list of deltas, not {type(given).__name__}")
    return [_checked(d) for d in given if not (isinstance(d, Snapshot) and d.value is None)]


def _checked(delta: object) -> Delta:
    if not isinstance(delta, Delta):
        raise UsageError(f"a dialect must return deltas, not {type(delta).__name__}")
    if isinstance(delta, End | Fault):
        return delta
    what = f"a {type(delta).__name__}"
    if not (
        delta.choice is None or (type(delta.choice) is int and 0 <= delta.choice < MAX_CHOICES)
    ):
        raise UsageError(f"the choice of {what} must be an integer from 0 to {MAX_CHOICES - 1}")
    if isinstance(delta, Snapshot):
        return _checked_snapshot(delta)
    fields = {name: _plain(value) for name, value in asdict(delta).items()}
    _fitted(fields, type(delta), what)
    if min(fields.get("token_ids") or [0]) < 0:
        raise UsageError("a token id cannot be negative")
    return delta


def _checked_snapshot(snapshot: Snapshot) -> Snapshot:
    if snapshot.field in _OF_REPLY:
        snapshot = replace(snapshot, choice=None)  # an error in one choice is the whole call's
    kinds = (_OF_REPLY if snapshot.choice is None else _OF_CHOICE) | _OF_PROMPT
    if snapshot.field not in kinds:
        whose = "with no choice" if snapshot.choice is None else "of a choice"
        raise UsageError(f"a Snapshot {whose} sets {', '.join(kinds)}; not {snapshot.field!r:.40}")
    what = f"the Snapshot of {snapshot.field}"
    return replace(snapshot, value=_fitted(_plain(snapshot.value), kinds[snapshot.field], what))


def check_output(output: Sequence[Any]) -> None:
    """Raise unless the last stage gave one record, which could be stored and read again."""
    if len(output) != 1 or not isinstance(record := output[0], Record):
        given = ", ".join(type(item).__name__ for item in output[:3]) or "nothing"
        raise UsageError(f"they must give one Record, not {given}")
    if isinstance(record.conversation, Conversation):
        record = replace(record, conversation=None)  # its fields are private, so they are ours
    _fitted(record, Record, "the Record that they gave")


def _plain(value: Any) -> Any:
    """An `array` or `TokenIds` will do for a list."""
    is_sequence = isinstance(value, Iterable) and not isinstance(value, str | bytes | dict)
    return list(value) if is_sequence else value


def _fitted(value: Any, kind: Any, what: str) -> Any:
    """`convert` takes a struct on trust, so the value is taken apart first."""
    try:
        parts = msgspec.to_builtins(value, builtin_types=(bytes,), enc_hook=_stand_in)
        fitted = msgspec.convert(parts, kind, builtin_types=(bytes,), dec_hook=_packed)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise UsageError(f"{what} is malformed ({error!s:.200})") from error
    return value if isinstance(value, msgspec.Struct) else fitted


def _stand_in(value: Any) -> Any:
    """For an object that msgspec does not know, such as a subclass of `str`."""
    if isinstance(value, Packed):
        return []  # its numbers were checked when it was made
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    return [None]  # which fits only a field that takes anything


def _packed(kind: type, value: Any) -> Any:
    return kind(value)
