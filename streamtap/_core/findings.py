"""The findings that the pipeline can make, each with its remedy and its effect on the verdict."""

from typing import Literal, NamedTuple

from .deltas import Fault
from .record import Finding


class FindingKind(NamedTuple):
    code: str
    remedy: str
    verdict: Literal["partial", "conflict"] | None = None
    """The best verdict that an affected choice can still get; `None` leaves the verdict alone."""

    def finding(
        self,
        what: str,
        choice: int | None = None,
        start: int | None = None,
        end: int | None = None,
        count: int | None = None,
    ) -> Finding:
        return Finding(self.code, f"{what}. {self.remedy}", choice, start, end, count)

    def fault(
        self,
        what: str,
        choice: int | None = None,
        start: int | None = None,
        end: int | None = None,
        count: int | None = None,
    ) -> Fault:
        return Fault(self.finding(what, choice, start, end, count), self.verdict)


_RESAMPLE = "Do not train on this call; sample it again."
_CHECK_PATH = "Check whatever relayed or saved the stream."

# The stream as a whole
SERVER_ERROR = FindingKind("server_error", "Fix the cause and retry the call.", "partial")
STREAM_TRUNCATED = FindingKind(
    "stream_truncated", "Read the stream to its end, and check timeouts on the way.", "partial"
)
EVENT_UNREADABLE = FindingKind("event_unreadable", _CHECK_PATH, "partial")
EVENT_LOST = FindingKind("event_lost", _CHECK_PATH, "partial")
EVENTS_REORDERED = FindingKind("events_reordered", f"{_RESAMPLE} {_CHECK_PATH}", "conflict")
RESPONSES_MIXED = FindingKind(
    "responses_mixed", f"{_RESAMPLE} Look for a proxy that retries in mid-stream.", "conflict"
)
EVENT_REPEATED = FindingKind("event_repeated", "The repeat was dropped, so nothing is lost.")
DIALECT_UNKNOWN = FindingKind(
    "dialect_unknown",
    "Check that this is the decoded body of a generation call, or name the dialect.",
    "partial",
)
CHOICE_MISSING = FindingKind("choice_missing", "Check that the server honours `n`.")
CAPTURE_FAULT = FindingKind("capture_fault", "This is a bug in streamtap: report it.", "partial")
STAGE_FAILED = FindingKind(
    "stage_failed", "Mend your stage or dialect; the log has the traceback.", "partial"
)
RECORD_MISSING = FindingKind(
    "record_missing",
    "It is still running, or its process or disk failed. Leave its rollout out of training.",
)
ENGINE_UNAVAILABLE = FindingKind(
    "engine_unavailable", "The agent is not to blame. Pause for less long, or raise `max_wait`."
)
REQUEST_UNREADABLE = FindingKind(
    "request_unreadable", "Pass the request's JSON body, uncompressed, so that calls can be linked."
)
LOG_AMBIGUOUS = FindingKind(
    "log_ambiguous", "Save each response to its own file, or record them with `tap`.", "partial"
)

# Token ids
TOKENS_MISSING = FindingKind(
    "tokens_missing",
    "Do not train on this call. `streamtap probe` shows which flags and endpoint lose nothing.",
    "partial",
)
TOKEN_GAP = FindingKind("token_gap", "Do not fill the gap by tokenising the text.", "partial")
TOKENS_SURPLUS = FindingKind("tokens_surplus", f"{_RESAMPLE} {_CHECK_PATH}", "conflict")
IDS_DISAGREE = FindingKind("ids_disagree", _RESAMPLE, "conflict")
COUNT_NOT_FINAL = FindingKind(
    "count_not_final", "Ask for usage, and read the stream to its end.", "partial"
)
COUNT_ABSENT = FindingKind("count_absent", "Set `stream_options.include_usage` in the request.")

# What goes with the ids
LOGPROBS_MISALIGNED = FindingKind(
    "logprobs_misaligned", "Do not pair them; recompute the logprobs from the ids."
)
LOGPROB_INVALID = FindingKind("logprob_invalid", "Recompute the logprobs from the ids.")
ECHO_UNRESOLVED = FindingKind("echo_unresolved", "Turn `echo` off, or ask for prompt ids.")
PROMPT_COUNT_MISMATCH = FindingKind(
    "prompt_count_mismatch", "Check the prompt ids before you train on them."
)
PROMPT_INVENTED = FindingKind(
    "prompt_invented", "They were not kept, and this call makes no sample. Send text or ids."
)
MASK_INVALID = FindingKind("mask_invalid", "The mask was not kept. " + _CHECK_PATH)
PROMPT_FOREIGN = FindingKind("prompt_foreign", "They were not kept. " + _CHECK_PATH)
SPANS_INVALID = FindingKind("spans_invalid", "Treat the weight versions as unknown.")
VALUES_DISAGREE = FindingKind("values_disagree", "Neither was kept. " + _CHECK_PATH)
CONTENT_DISAGREES = FindingKind(
    "content_disagrees", "The streamed form was kept; a client may have used the other."
)
ARGUMENTS_CUMULATIVE = FindingKind(
    "arguments_cumulative",
    "The whole JSON was kept; a client that joins the fragments gets broken JSON.",
)
MESSAGES_LOST = FindingKind(
    "messages_lost", "Restore the ledger's damaged lines. The call's tokens are not affected."
)
