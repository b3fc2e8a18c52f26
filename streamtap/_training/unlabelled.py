"""Splits the calls that have no `rollout` label into sets that cannot link to each other.

Each record offers keys and seeks keys, and two records fall into one set if one seeks what the
other offers. A set may hold several rollouts, so a collision of keys costs only memory. The records
wait on disk meanwhile.
"""

import pickle
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain, groupby
from zlib import crc32

from .._core.record import Record
from .._ledger.source import scratch_database
from .._rollouts.keys import content_keys, kin_keys
from .._rollouts.tokens import WIDTH

_SCHEMA = """
    CREATE TABLE records (number INTEGER PRIMARY KEY, root, pickled);
    CREATE TABLE offers (key, number, PRIMARY KEY (key, number)) WITHOUT ROWID;
    CREATE TABLE sought (key PRIMARY KEY, number) WITHOUT ROWID
"""


class Unlabelled:
    def __init__(self) -> None:
        self._database = scratch_database(_SCHEMA)
        self._joined_to = array("q")
        self._last_ids: defaultdict[int, set[int]] = defaultdict(set)
        """For each length that a prompt and its reply have, the ids that such ones end in."""

    def add_all(self, records: Iterable[Record]) -> None:
        for record in records:
            number = len(self._joined_to)
            self._joined_to.append(number)
            row = (number, pickle.dumps(record))
            self._database.execute("INSERT INTO records VALUES (?, NULL, ?)", row)
            offers = [(hash(key), number) for key in self._offers(record)]
            self._database.executemany("INSERT OR IGNORE INTO offers VALUES (?, ?)", offers)

    def take_other_sides(self, labelled: Iterable[Record]) -> list[Record]:
        """Remove and return the other sides and recordings of the calls of `labelled`."""
        if not self._joined_to:
            return []
        taken: list[Record] = []
        query = "FROM records WHERE number IN (SELECT number FROM offers WHERE key = ?)"
        for record in chain(labelled, taken):  # `taken` grows meanwhile, tier after tier
            for key in map(hash, kin_keys(record)):
                if rows := self._database.execute(f"SELECT pickled {query}", [key]).fetchall():
                    taken += (pickle.loads(pickled) for (pickled,) in rows)
                    self._database.execute(f"DELETE {query}", [key])
        return taken

    def sets(self) -> Iterator[list[Record]]:
        execute = self._database.execute
        for number, pickled in execute("SELECT number, pickled FROM records"):
            for key in self._seeks(pickle.loads(pickled)):
                self._join_offerers(hash(key), number)
        roots = ((self._root(number), number) for number in range(len(self._joined_to)))
        self._database.executemany("UPDATE records SET root = ? WHERE number = ?", roots)
        execute("CREATE INDEX by_root ON records (root)")
        rows = execute("SELECT root, pickled FROM records ORDER BY root, number")
        for _, members in groupby(rows, key=lambda row: row[0]):
            yield [pickle.loads(pickled) for _, pickled in members]

    def close(self) -> None:
        self._database.close()

    def _offers(self, record: Record) -> Iterator[Hashable]:
        yield from content_keys(record)[0]
        yield from kin_keys(record)
        for choice in record.choices:
            if (prompt := choice.prompt_token_ids) and (ids := choice.token_ids):
                tokens = prompt.tobytes() + ids.tobytes()
                self._last_ids[len(tokens) // WIDTH].add(ids[-1])
                yield len(tokens), crc32(tokens)

    def _seeks(self, record: Record) -> Iterator[Hashable]:
        yield from content_keys(record)[1]
        yield from kin_keys(record)
        prompts = (record.prompt_token_ids, *(choice.prompt_token_ids for choice in record.choices))
        for distinct in {prompt.tobytes() for prompt in prompts if prompt}:
            packed, ids = memoryview(distinct), memoryview(distinct).cast("i")
            for length, last_ids in self._last_ids.items():
                if length <= len(ids) and ids[length - 1] in last_ids:
                    yield length * WIDTH, crc32(packed[: length * WIDTH])

    def _join_offerers(self, key: int, number: int) -> None:
        """The first seeker of a key joins all who offer it, so later ones need only join that."""
        execute = self._database.execute
        others = execute("SELECT number FROM sought WHERE key = ?", [key]).fetchall()
        if not others:
            others = execute("SELECT number FROM offers WHERE key = ?", [key]).fetchall()
            if others:
                execute("INSERT INTO sought VALUES (?, ?)", [key, number])
        for (other,) in others:
            first, second = sorted((self._root(number), self._root(other)))
            self._joined_to[second] = first

    def _root(self, number: int) -> int:
        joined_to = self._joined_to
        while joined_to[number] != number:
            joined_to[number] = joined_to[joined_to[number]]
            number = joined_to[number]
        return number
