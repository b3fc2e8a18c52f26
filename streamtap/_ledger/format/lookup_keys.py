"""The lookup keys under which an index files a record, so that the next request finds it.

Each is stored as a short hash. Two keys may share one, so whoever asks checks what comes back.
"""

from hashlib import blake2b

from ..._core.record import Record
from ..._core.values import text_to_bytes
from ..._rollouts.keys import KEYS_VERSION, offered_keys
from ..errors import Damaged
from .codec import decode_outline
from .entries import Entry

VERSION = f"1k{KEYS_VERSION}"
"""Raise its first number with any change to `hash_of`. Hashes of another version are made again."""

_HASH_BYTES = 8
_PREFIX = f"{VERSION}:"


def hash_of(rollout: str | None, key: str) -> bytes:
    text = "\0".join(["clue", "\1" if rollout is None else rollout, key])
    return blake2b(text_to_bytes(text), digest_size=_HASH_BYTES).digest()


def lookup_keys_for(record: Record) -> str:
    """For `Head.clues`."""
    rollout = record.labels.get("rollout")
    return _PREFIX + "".join(hash_of(rollout, key).hex() for key in offered_keys(record))


def lookup_keys_of(entry: Entry) -> list[bytes]:
    """From a record's head; or more slowly from its body, if the head has none of this version."""
    if entry.head.kind != "record":
        return []
    stored = entry.head.clues
    try:
        if stored is None or not stored.startswith(_PREFIX):
            stored = lookup_keys_for(decode_outline(entry))
        return unpack(bytes.fromhex(stored.removeprefix(_PREFIX)))
    except (Damaged, ValueError):
        return []  # whoever reads the record reports it


def unpack(joined: bytes) -> list[bytes]:
    return [joined[at : at + _HASH_BYTES] for at in range(0, len(joined), _HASH_BYTES)]
