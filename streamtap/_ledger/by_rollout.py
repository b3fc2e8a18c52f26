"""Loads the rollouts that `Reader.by_rollout` has located, in this process or a worker."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

from .._core.episodes import EpisodeState
from .._core.record import Record, with_episode
from .episodes.state import episode_from
from .format.marks import is_mark
from .index.reader import IndexedReader, Places
from .reader import RolloutEntries


def load_rollouts(
    rollouts: Iterable[RolloutEntries], *, display: bool = True
) -> Iterator[tuple[list[Record], EpisodeState | None]]:
    """Each one's records and its episode. Without `display`, see `decode_record`."""
    with ExitStack() as stack:
        readers: dict[Path, IndexedReader] = {}
        for stored in rollouts:
            if isinstance(places := stored.content, Places):
                if places.path not in readers:
                    readers[places.path] = stack.enter_context(places.reader(places.path))
                records, entries = readers[places.path].load(stored, display=display)
            else:
                records, entries = stored.content
            finished = {record.id for record in records if not is_mark(record)}
            episode = episode_from(entries, finished)
            yield [with_episode(r, episode) for r in records] if episode else records, episode
