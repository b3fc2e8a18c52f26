"""The last stage: hands each record to a ledger."""

from .._core.errors import UsageError
from .._core.record import Record
from .ledger import Ledger, check_record


class LedgerSink:
    """Queues each record for `ledger`, without waiting for it, and passes the record on."""

    def __init__(self, ledger: Ledger) -> None:
        if not isinstance(ledger, Ledger):
            raise UsageError(f"LedgerSink takes a streamtap.Ledger, not {type(ledger).__name__}")
        self._ledger = ledger

    def feed(self, record: Record) -> list[Record]:
        check_record(record)
        self._ledger._commit(record)
        return [record]

    def close(self) -> list[Record]:
        """The ledger stays open, as it serves many streams."""
        return []
