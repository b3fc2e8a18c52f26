"""What each API's finish reasons say of how a reply ended. All others say nothing for certain."""

CLOSED = frozenset({"stop", "tool_calls", "function_call", "completed", "end_turn", "tool_use"})
"""The model ended its turn. Chat says `stop` for a stop string too: see `Choice.stop_string`."""

AT_LIMIT = frozenset(
    {"length", "limit", "max_tokens", "MAX_TOKENS", "max_output_tokens", "incomplete"}
    | {"model_length", "model_context_window_exceeded"}
)
"""It ran out of tokens, or of context."""

CUT_SHORT = frozenset({"repetition", *AT_LIMIT})
"""The engine stopped it by a rule of the request, before the model had ended it."""

AT_STOP_STRING = frozenset({"stop_sequence", "word"})

CALLED_OFF = frozenset({"abort", "aborted", "cancelled", "canceled"})
"""Someone stopped a sound reply, as a weight update does. It can be continued."""

ABORTS = frozenset({"timeout", "not_finished", "error", "none", *CALLED_OFF})
"""It was stopped from outside."""

LEFT_OPEN = frozenset({None, *ABORTS, *CUT_SHORT})
"""Its ids do not end in the token that closes a turn."""
