"""The last stage: hands each record to a ledger."""

from .._core.errors import UsageError
from .._core.record import Record
from ..stages._pipe import StoringStage
from .ledger import Ledger, check_record


class LedgerSink(StoringStage):
    """Queues each record for `ledger`, without waiting for it, and passes the record on.

    In a `pipe` with a `TokenReconciler`, it also stores the call's begin mark.
    """

    def __init__(self, ledger: Ledger) -> None:
        if not isinstance(ledger, Ledger):
            raise UsageError(f"LedgerSink takes a streamtap.Ledger, not {type(ledger).__name__}")
        self._ledger = ledger
        self._keeps_messages = ledger._keep_messages
        self._awaited: set[str] = set()  # ids of the calls that have only a mark so far

    def feed(self, record: Record) -> list[Record]:
        """Queue a record for the ledger, and pass it on."""
        check_record(record)
        self._awaited.discard(record.id)
        self._ledger._commit(record)
        return [record]

    def close(self) -> list[Record]:
        """The ledger stays open, as it serves many streams."""
        return []

    def _begin(self, mark: Record) -> None:
        self._awaited.add(mark.id)
        self._ledger._begin(mark)

    def _end(self, stand_in: Record) -> None:
        if stand_in.id in self._awaited:
            self.feed(stand_in)
