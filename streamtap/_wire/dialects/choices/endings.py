"""Why a choice ended, which `finish_reason` alone does not always say."""

from collections.abc import Iterator
from typing import Any

from ...._core.deltas import Delta, Snapshot
from ...._core.record import ServerError
from ..routing import fields, name
from .wire import Chunk, Envelope, WireChoice

CONTEXT_ONLY = "context_only"
"""The finish reason of the first half of a call that two workers share.

One worker reads the prompt and samples a token, and says `length`. The reply that the client gets
is the other worker's, which repeats that token (TensorRT-LLM) or samples it afresh (vLLM).
"""

# Dynamo has only OpenAI's few words for `finish_reason`, so it calls a cancelled request `stop`.
_HIDDEN_BY_DYNAMO = ("cancelled", "abort", "aborted", "error", "repetition")
# Gateways in front of Claude put its words in `stop_reason`, where vLLM puts the stop string.
_NOT_STOP_STRINGS = ("end_turn", "stop_sequence", "tool_use")


def ending(choice: WireChoice, index: int, chunk: Chunk[Any], around: Envelope) -> Iterator[Delta]:
    """The deltas of a choice that has a `finish_reason`."""
    reason = _true_reason(choice, chunk, around)
    yield Snapshot("finish_reason", reason, index)
    if reason in ("stop", "tool_calls") and (stop := _stop_string(choice, chunk)):
        yield Snapshot("stop_string", stop, index)
    if reason == "error":
        yield Snapshot("error", ServerError("The server ended a choice with the reason 'error'"))


def _true_reason(choice: WireChoice, chunk: Chunk[Any], around: Envelope) -> str | None:
    # A whole reply has one detailed reason for all its choices, so it counts against each.
    if chunk.nvext is not None and chunk.nvext.detailed_finish_reason in _HIDDEN_BY_DYNAMO:
        return name(chunk.nvext.detailed_finish_reason)
    hands_over = (
        fields(choice.disaggregated_params).get("request_type") == CONTEXT_ONLY
        or fields(around.kv_transfer_params).get("do_remote_prefill") is True
    )
    # If the first token already ends the reply, there is no second half.
    if hands_over and choice.finish_reason in ("length", "not_finished"):
        return CONTEXT_ONLY
    return choice.finish_reason


def _stop_string(choice: WireChoice, chunk: Chunk[Any]) -> str | None:
    """Each of these fields holds a number instead if a stop token ended the choice."""
    if choice.stop_reason not in _NOT_STOP_STRINGS and (stop := name(choice.stop_reason)):
        return stop
    return name(choice.matched_stop) or name(chunk.nvext and chunk.nvext.stop_reason)
