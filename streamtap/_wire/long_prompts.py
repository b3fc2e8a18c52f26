"""Lets a reader pass over a prompt's ids, which can be all but a few bytes of a reply's event.

Several parts look at that event: to tell its dialect, to see an abort, to hide the ids. Only the
record needs them decoded, which takes milliseconds for each 100,000. Even that is spared where they
are, byte for byte, the ids that this process has just sent.
"""

from hashlib import sha256
from weakref import WeakValueDictionary

import msgspec

from .._core.packed import TokenIds

_KEYS = (b'"prompt_token_ids":[', b'"input_ids":[')
_LONG = 2048  # bytes; a shorter list is as quickly decoded as looked for

_written: WeakValueDictionary[bytes, TokenIds] = WeakValueDictionary()
"""By the digest of their JSON, for as long as their call holds them."""


def write_prompt(ids: TokenIds) -> bytes:
    """The ids as a JSON list, which `known_prompt` then recognises."""
    text = msgspec.json.encode(ids.tolist())
    if len(text) > _LONG:
        _written[sha256(text).digest()] = ids
    return text


def known_prompt(text: bytes | None) -> TokenIds | None:
    return _written.get(sha256(text).digest()) if text and _written else None


def set_prompt_aside(data: bytes) -> tuple[bytes, bytes | None]:
    """JSON with only the first id of its long prompt, and that prompt's whole list, if it has one.

    A key is told by its bytes, as inside a string its quotes would have backslashes.
    """
    for key in _KEYS if len(data) > _LONG else ():
        start = data.find(key) + len(key)
        if start < len(key) or not data[start : start + 1].isdigit():
            continue
        end = data.find(b"]", start)
        if end - start > _LONG and (second := data.find(b",", start, end)) > 0:
            return data[:second] + data[end:], data[start - 1 : end + 1]
    return data, None
