"""The tags under which an index files an entry: short hashes of what it may be asked for by.

Two questions may share a tag, so whoever asks checks what comes back.
"""

from hashlib import blake2b

from ..._core.record import Record
from ..._core.values import text_to_bytes
from ..._rollouts.keys import KEYS_VERSION, offered_keys
from ..errors import Damaged
from .codec import decode_outline
from .entries import Entry
from .episode_entries import EPISODE

VERSION = f"1k{KEYS_VERSION}"
"""Raise its first number with any change to a tag. An index of another version is passed over."""

TAG_BYTES = 8
NOTES_PER_TAG = 16
_CLUES = f"{VERSION}:"


def tag(kind: str, *values: str | int | None) -> bytes:
    text = "\0".join([kind, *("\1" if value is None else str(value) for value in values)])
    return blake2b(text_to_bytes(text), digest_size=TAG_BYTES).digest()


def tags_of(entry: Entry) -> list[bytes]:
    head = entry.head
    tags = [] if head.rollout is None else [tag("rollout", head.rollout)]
    if head.kind == "record":
        tags += (tag("key", head.key), *lookup_keys_of(entry))
        if head.response_id is not None:
            tags.append(tag("response", head.response_id))
    elif head.kind == EPISODE:
        tags.append(tag("notes", head.rollout))
        if head.number:
            tags.append(tag("stream", head.stream, head.number // NOTES_PER_TAG))
    return tags


def lookup_keys_for(record: Record) -> str:
    """`Head.clues`: the tags by which a request that continues `record` finds it."""
    rollout = record.labels.get("rollout")
    return _CLUES + "".join(tag("clue", rollout, key).hex() for key in offered_keys(record))


def lookup_keys_of(entry: Entry) -> list[bytes]:
    """From a record's head; or more slowly from its body, if another release wrote it."""
    clues = entry.head.clues
    try:
        if clues is None or not clues.startswith(_CLUES):
            clues = lookup_keys_for(decode_outline(entry))
        packed = bytes.fromhex(clues.removeprefix(_CLUES))
    except (Damaged, ValueError):
        return []  # whoever reads the record reports it
    return [packed[at : at + TAG_BYTES] for at in range(0, len(packed), TAG_BYTES)]
