"""Keeps what a server quotes of the request, or of a credential, out of the record."""

import re

from msgspec.structs import replace

from ..._core.deltas import Fault
from ..._core.findings import DIALECT_UNKNOWN, EVENT_UNREADABLE
from ..._core.record import ServerError
from ..._wire.redaction import LEFT_OUT, Redactor

_EXCERPT = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\"""")
_NAME = re.compile(r"[A-Za-z_.]{1,40}|\d{1,3}")  # a kind of error, or an HTTP status


def without_quotes(error: ServerError, redactor: Redactor) -> ServerError:
    def name(text: str | None) -> str | None:
        return text if text is None or _NAME.fullmatch(text) else redactor.error(text)

    return ServerError(redactor.error(error.message), name(error.type), name(error.code))


def without_excerpt(fault: Fault, redactor: Redactor, *, of_error: bool) -> Fault:
    """These findings show the start of a body. That of an error is cut anywhere, so it all goes."""
    finding = fault.finding
    if finding.code not in (DIALECT_UNKNOWN.code, EVENT_UNREADABLE.code):
        return fault

    def redacted(excerpt: re.Match[str]) -> str:
        return f"'{LEFT_OUT}'" if of_error else redactor.excerpt(excerpt[0])

    return replace(fault, finding=replace(finding, message=_EXCERPT.sub(redacted, finding.message)))
