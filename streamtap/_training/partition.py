"""Sorts calls into sets that can be linked apart, where their `rollout` labels are not enough.

Two things cross labels. The sides and the second recordings of a call are *kin*, whichever of them
has a label, and must be read together, or its tokens would be trained twice. And calls with no
label must be read with the other unlabelled calls that they may continue.

Both are found by keys. A set may hold several rollouts, so a collision of keys costs only memory.
The unlabelled records wait on disk meanwhile.
"""

import pickle
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import groupby
from zlib import crc32

from .._calls.recordings import recording_keys
from .._core.packed import TokenIds
from .._core.record import Record
from .._core.sharing import SharedPrompts
from .._ledger.scratch import scratch_database
from .._rollouts.keys import content_keys, kin_keys
from .._rollouts.linker import calls_of

_SCHEMA = """
    CREATE TABLE records (number INTEGER PRIMARY KEY, root, pickled);
    CREATE INDEX by_root ON records (root);
    CREATE TABLE kin (key PRIMARY KEY, number) WITHOUT ROWID;
    CREATE TABLE offers (key, number, PRIMARY KEY (key, number)) WITHOUT ROWID;
    CREATE TABLE sought (key PRIMARY KEY, number) WITHOUT ROWID
"""


class Partition:
    """Its members are numbered: first each unlabelled record, and then each labelled rollout.

    Add those, call `settle_kin`, `take` the sets that have a rollout, and then read the `rest`.
    """

    def __init__(self) -> None:
        self._database = scratch_database(_SCHEMA)
        self._joined_to = array("q")
        self._unlabelled = 0
        self._last_ids: defaultdict[int, set[int]] = defaultdict(set)
        """For each length that a prompt and its reply have, the ids that such ones end in."""
        self.has_unnamed_kin = False
        """Whether an unlabelled call may have kin that no shared response id points to."""

    def add_unlabelled(self, record: Record) -> None:
        number = self._new_member()
        self._unlabelled += 1
        self.has_unnamed_kin |= "exchange" in record.labels or record.response_id is None
        row = number, pickle.dumps(record)
        self._database.execute("INSERT INTO records VALUES (?, NULL, ?)", row)
        for key in kin_keys(record):
            self._join_kin(key, number, claim=True)

    def add_rollout(self, records: Iterable[Record], shared: Iterable[str]) -> int:
        """Returns its number. `shared` are those of its response ids that another label has too."""
        number, shared = self._new_member(), set(shared)
        for record in records:
            # Two rollouts may number their exchanges alike, so only a response makes those kin.
            named = set(recording_keys(record)) if record.response_id in shared else ()
            for key in kin_keys(record):
                self._join_kin(key, number, claim=key in named)
        return number

    def settle_kin(self) -> None:
        roots = ((self.root(number), number) for number in range(self._unlabelled))
        self._database.executemany("UPDATE records SET root = ? WHERE number = ?", roots)

    def take(self, root: int, labelled: Iterable[Record]) -> list[Record] | None:
        """Remove and return a set's unlabelled records, if all are of its `labelled` ones' calls.

        Otherwise one is a call of its own, such as a twin from a server that sends no response id.
        Another unlabelled call may continue that, so the set is not whole, and waits for `rest`.
        """
        rows = "FROM records WHERE root = ?"
        found = self._database.execute(f"SELECT pickled {rows} ORDER BY number", [root]).fetchall()
        if not found:
            return []
        records = _unpickled(pickled for (pickled,) in found)
        if any("rollout" not in call.record.labels for call in calls_of([*labelled, *records])):
            return None
        self._database.execute(f"DELETE {rows}", [root])
        return records

    def rest(self) -> Iterator[tuple[int, list[Record]]]:
        """Join the unlabelled records that are left by their links. Gives each set and its root."""
        for number, record in self._waiting():
            offers = [(hash(key), number) for key in self._offers(record)]
            self._database.executemany("INSERT OR IGNORE INTO offers VALUES (?, ?)", offers)
        lengths = sorted(self._last_ids)
        for number, record in self._waiting():
            for key in content_keys(record)[1]:
                self._join_offerers(key, number)
            for prompt, ids in _prompts_and_replies(record):
                self._join_ancestors(prompt + ids[:-1], lengths, number)
        self.settle_kin()
        query = "SELECT root, pickled FROM records ORDER BY root, number"
        rows = groupby(self._database.execute(query), key=lambda row: row[0])
        return ((root, _unpickled(pickled for _, pickled in members)) for root, members in rows)

    def root(self, number: int) -> int:
        """The lowest number in a member's set."""
        joined_to = self._joined_to
        while joined_to[number] != number:
            joined_to[number] = joined_to[joined_to[number]]
            number = joined_to[number]
        return number

    def close(self) -> None:
        self._database.close()

    def _waiting(self) -> Iterator[tuple[int, Record]]:
        rows = self._database.execute("SELECT number, pickled FROM records ORDER BY number")
        return ((number, pickle.loads(pickled)) for number, pickled in rows)

    def _new_member(self) -> int:
        self._joined_to.append(number := len(self._joined_to))
        return number

    def _join(self, one: int, other: int) -> None:
        first, second = sorted((self.root(one), self.root(other)))
        self._joined_to[second] = first

    def _join_kin(self, key: Hashable, number: int, *, claim: bool) -> None:
        """Join the member that claimed this key. With `claim`, later ones can join this one."""
        execute = self._database.execute
        if found := execute("SELECT number FROM kin WHERE key = ?", [hash(key)]).fetchone():
            self._join(number, found[0])
        elif claim:
            execute("INSERT INTO kin VALUES (?, ?)", [hash(key), number])

    def _offers(self, record: Record) -> Iterator[Hashable]:
        yield from content_keys(record)[0]
        for prompt, ids in _prompts_and_replies(record):
            if ids:
                self._last_ids[len(prompt) + len(ids)].add(ids[-1])
                yield len(prompt) + len(ids), crc32((prompt + ids).tobytes())

    def _join_ancestors(self, tokens: TokenIds, lengths: list[int], number: int) -> None:
        """Join every call whose prompt and reply are a start of `tokens`.

        The longest is enough, as it joins the others in its turn. Seeking all
        would take a step for each earlier turn of each turn.
        """
        ids = memoryview(tokens.tobytes()).cast("i")
        for at in reversed(range(bisect_right(lengths, len(ids)))):
            length = lengths[at]
            possible = ids[length - 1] in self._last_ids[length]
            if possible and self._join_offerers((length, crc32(ids[:length])), number):
                return

    def _join_offerers(self, key: Hashable, number: int) -> bool:
        """The first seeker of a key joins all who offer it, so later ones need only join that."""
        execute, hashed = self._database.execute, hash(key)
        others = execute("SELECT number FROM sought WHERE key = ?", [hashed]).fetchall()
        if not others:
            others = execute("SELECT number FROM offers WHERE key = ?", [hashed]).fetchall()
            if others:
                execute("INSERT INTO sought VALUES (?, ?)", [hashed, number])
        for (other,) in others:
            self._join(number, other)
        return bool(others)


def _prompts_and_replies(record: Record) -> list[tuple[TokenIds, TokenIds]]:
    pairs = [(c.prompt_token_ids or record.prompt_token_ids, c.token_ids) for c in record.choices]
    pairs = pairs or [(record.prompt_token_ids, None)]
    return [(prompt, ids or TokenIds()) for prompt, ids in pairs if prompt]


def _unpickled(pickles: Iterable[bytes]) -> list[Record]:
    shared = SharedPrompts()
    return [shared.share_those_of(pickle.loads(pickled)) for pickled in pickles]
