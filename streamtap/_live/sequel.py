"""What a body holds after its terminal event.

By then the record is made and stored. But a proxy that retries can send a second reply in the same
body, and the openai SDK gives its caller both. That reply gets a record of its own.
"""

from .._wire.dialects import DialectOption
from ..stages._capture import Capture

_MAX_BYTES = 1 << 18


class Sequel:
    """Holds the bytes until they show a reply. A late count, a comment or `[DONE]` is none."""

    def __init__(self, dialect: DialectOption) -> None:
        self.body = b""
        self._dialect = dialect

    def shows_a_reply(self, data: bytes) -> bool:
        if len(self.body) > _MAX_BYTES:
            self.body = b""
        self.body += data
        if b"{" not in self.body:
            return False
        trial = Capture(dialect=self._dialect)
        trial.feed(self.body)
        return any(
            c.text or c.reasoning or c.tool_calls or c.token_ids for c in trial.close().choices
        )
