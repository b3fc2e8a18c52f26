"""One declared merge rule for each field. No rule looks at a value's type to decide."""

from collections.abc import Callable
from typing import Any, Final

from ..._core.deltas import Count

DISPUTED: Final = object()
"""Stands for a value that the server sent in two different forms."""

Rule = Callable[[Any, Any], Any]


def keep_first(old: Any, new: Any) -> Any:
    return old


def keep_last(old: Any, new: Any) -> Any:
    return new


def must_agree(old: Any, new: Any) -> Any:
    return old if old == new else DISPUTED


def keep_all(old: Any, new: Any) -> Any:
    """For witnesses of ids, which the reconciler compares. The value is a list of distinct ones."""
    return old if new[0] in old else [*old[:3], *new]


SNAPSHOT_RULES: Final[dict[str, Rule]] = {
    "dialect": keep_first,
    "engine": keep_first,
    "model": keep_first,
    "response_id": keep_first,
    "error": keep_first,  # later errors are usually its consequences
    "text": keep_last,  # it also replaces what steps have appended
    "restated": keep_last,  # it only fills in what steps have left empty
    "finish_reason": keep_last,
    "token_ids": keep_all,
    "logprobs": keep_last,
    "prompt_token_ids": must_agree,
    "prompt_logprobs": keep_last,
    "weight_versions": must_agree,
    "weight_version": must_agree,  # one label for a whole choice, from a server with no spans
    "routed_experts": keep_last,
    "sampling_mask": keep_last,
    "stop_string": keep_last,
    "context_cut": keep_first,  # the prompt that was sent is not the one that was read
    # Two hints on how to read the logprobs, which are not fields of the record:
    "may_echo_prompt": keep_first,
    "zero_means_unknown": keep_first,
    # For a format whose token events have no response id: a sign that two responses are mixed.
    "change_of_id": keep_first,
}


def merge_counts(old: Count | None, new: Count, *, final: bool) -> Count:
    """The later number replaces the earlier; a number that `new` leaves out stays."""
    old = old or Count(new.choice)
    prompt = old.prompt_tokens if new.prompt_tokens is None else new.prompt_tokens
    if new.completion_tokens is None:
        return Count(new.choice, old.completion_tokens, prompt, old.final)
    return Count(new.choice, new.completion_tokens, prompt, final)
