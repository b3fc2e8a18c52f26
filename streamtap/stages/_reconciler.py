"""Checks a merged reply against itself, and writes the record.

Invariants:
- It knows no dialect, and has no tokenizer: text is never evidence for an id.
- Witnesses of ids are compared, never joined. The ids in a record are one witness's, unchanged.
- A choice is `exact` only if a final count covers it and no fault stands against it. Every check
  speaks through faults, so each lesser verdict comes with the finding that caused it.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from .._core.deltas import Fault
from .._core.errors import UsageError
from .._core.findings import CHOICE_MISSING, SERVER_ERROR, STREAM_TRUNCATED
from .._core.record import Record, ServerError, Status, Usage
from .._wire.conversation.as_chat import messages_as_chat, tools_as_chat
from .._wire.conversation.fingerprint import fingerprint
from .._wire.redaction import Redactor
from .._wire.request import Request
from ._call import begin_call
from ._reconcile.choices import ChoiceJudge
from ._reconcile.prompts import Prompts
from ._reconcile.quotes import without_excerpt, without_quotes
from ._reply import Reply


class TokenReconciler:
    """Turns a `Reply` into a `Record`. The arguments are those of `Capture`."""

    def __init__(
        self,
        *,
        request: Mapping[str, Any] | bytes | str | Request | None = None,
        labels: Mapping[str, str] | None = None,
        http_status: int | None = None,
        keep_messages: bool = False,
    ) -> None:
        self._keep_messages = keep_messages
        self._request = Request.of(request)
        self._begun = begin_call(labels, self._request, http_status)
        self._amend: Callable[[Record], Record] | None = None  # for the taps to add to a record
        self._credentials: Sequence[str] = ()  # those that a tap saw, to keep out of an error

    def feed(self, reply: Reply) -> list[Record]:
        """Check a reply, and return its one record."""
        if not isinstance(reply, Reply):
            raise UsageError(f"TokenReconciler takes a Reply, not {type(reply).__name__}")
        redactor = Redactor(self._request.body, self._credentials)
        error = self._error(reply)
        error = error and without_quotes(error, redactor)
        status = "error" if error else self._status(reply)
        prompts = Prompts(reply, self._request)
        faults = [*self._request.faults, *self._ending_faults(reply, status, error)]
        faults += (without_excerpt(f, redactor, of_error=bool(error)) for f in reply._faults)
        choices, all_faults = ChoiceJudge(reply, prompts, faults).judge()
        record = replace(
            self._begun,
            dialect=reply.dialect,
            status=status,
            choices=choices,
            findings=tuple(fault.finding for fault in all_faults),
            prompt_token_ids=prompts.shared_ids(),
            usage=_usage(reply, prompts),
            model=self._request.with_adapter(reply._snapshots.get("model", self._begun.model)),
            response_id=reply._snapshots.get("response_id"),
            engine=reply._snapshots.get("engine"),
            error=error,
            conversation=fingerprint(self._request.body, self._request.conversation, choices),
            first_token_at=reply._first_token_at,
            ended_at=time.time(),
        )
        if self._keep_messages:
            record = self._with_messages(record)
        return [record if self._amend is None else self._amend(record)]

    def close(self) -> list[Record]:
        """Nothing is ever held back."""
        return []

    def _with_messages(self, record: Record) -> Record:
        body = self._request.body or {}
        if (messages := messages_as_chat(body)) is None:
            return record
        return replace(record, messages=messages, tools=tools_as_chat(body))

    def _error(self, reply: Reply) -> ServerError | None:
        error: ServerError | None = reply._snapshots.get("error")
        http_status = self._begun.http_status
        if error is None and http_status is not None and http_status >= 300:
            return ServerError(f"HTTP status {http_status}", code=str(http_status))
        return error

    def _status(self, reply: Reply) -> Status:
        finished = all(choice.finish_reason is not None for choice in reply.choices)
        all_finished = reply.choices and finished and len(reply.choices) >= self._expected(reply)
        return "complete" if reply.ended or all_finished else "truncated"

    def _expected(self, reply: Reply) -> int:
        """How many choices there should be, as far as the request and the indexes show."""
        highest = reply.choices[-1].index if reply.choices else 0
        return max(self._request.prompts * self._request.samples, highest + 1)

    def _ending_faults(
        self, reply: Reply, status: Status, error: ServerError | None
    ) -> Iterator[Fault]:
        if error is not None:
            yield SERVER_ERROR.fault(f"The server reported an error: {error.message[:300]!r}")
        elif status == "truncated":
            yield STREAM_TRUNCATED.fault("The stream stopped before the reply was finished")
        elif 0 < len(reply.choices) < (expected := self._expected(reply)):
            yield CHOICE_MISSING.fault(f"Only {len(reply.choices)} of {expected} choices came")


def _usage(reply: Reply, prompts: Prompts) -> Usage | None:
    completion = reply._total.completion_tokens if reply._total else None
    if completion is None:
        own = [c._tokens.count.completion_tokens for c in reply.choices if c._tokens.count]
        sent = [count for count in own if count is not None]
        completion = sum(sent) if sent else None
    prompt = prompts.count()
    return None if prompt is None and completion is None else Usage(prompt, completion)
