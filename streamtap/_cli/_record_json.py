"""A record as one line of strict JSON, under the names that `Record` has."""

import json
from typing import Any

import msgspec

from .._core.packed import Packed
from .._core.record import Record


def _as_list(value: Any) -> Any:
    if isinstance(value, Packed):
        return value.tolist()
    raise NotImplementedError(type(value))


_ENCODER = msgspec.json.Encoder(enc_hook=_as_list)


def record_json(record: Record) -> bytes:
    """JSON has no NaN or infinity, so each is null. Bytes are base64."""
    fields = msgspec.structs.asdict(record)
    del fields["conversation"], fields["episode"]
    if record.messages is None:
        del fields["messages"], fields["tools"]
    try:
        return _ENCODER.encode(fields) + b"\n"
    except UnicodeEncodeError:  # a lone surrogate, which only an escape can carry
        text = json.dumps(msgspec.to_builtins(fields, enc_hook=_as_list))
        strict = json.loads(text, parse_constant=lambda _: None)
        return json.dumps(strict, separators=(",", ":")).encode() + b"\n"
