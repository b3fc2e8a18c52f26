"""The side of a `Ledger` that taps and gateways use. It is no part of the public class."""

from contextlib import suppress

from .._core.errors import UsageError
from .._core.record import Record
from .._rollouts.prefix import Match, PrefixSearch
from .episodes.state import ServedEntry, ServingEntry, tagged
from .format.codec import RawCall
from .ledger import Ledger, Sealable
from .writer.commit import Commit


class Intake:
    """Takes live calls into a ledger. Only the look-ups block, or raise."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.strict = ledger._strict
        self.keep_raw = ledger._keep_raw
        self.keep_messages = ledger._keep_messages

    def begin(self, mark: Record) -> Commit:
        return self._ledger._begin(mark)

    def commit(self, record: Record, *, raw: RawCall | None = None) -> Commit:
        return self._ledger._commit(record, raw=raw)

    def serving(self, record: Record) -> None:
        """Before its commit: have its episode doubt the record, until `served`."""
        self._tell_episode(record, ServingEntry(call=record.id))

    def served(self, record: Record, *, taken_back_by: str | None) -> None:
        self._tell_episode(record, ServedEntry(call=record.id, taken_back_by=taken_back_by))

    def _tell_episode(self, record: Record, entry: ServingEntry | ServedEntry) -> None:
        with suppress(UsageError):  # the ledger is closed, or is a sink that holds no episodes
            self._ledger._write_entry(record.labels["rollout"], tagged(entry), numbered=False)

    def flush(self) -> Commit:
        """Settles when all that is queued now has been stored, or counted as lost."""
        return self._ledger._flush()

    def track(self, call: Sealable) -> None:
        """Have the ledger's `close` seal `call`, which is held weakly."""
        self._ledger._track(call)

    def untrack(self, call: Sealable) -> None:
        self._ledger._untrack(call)

    def find_prefix(self, search: PrefixSearch, rollout: str | None) -> Match:
        return self._ledger._match(search, rollout)
