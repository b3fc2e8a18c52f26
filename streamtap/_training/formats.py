"""Rows as JSON Lines or Parquet. A worker encodes each row, and one process writes them."""

import json
from collections.abc import Sequence
from typing import Any, BinaryIO

import orjson

from .._core.errors import UsageError
from .shapes import Row

_ROW_GROUP_BYTES = 16 << 20


class JsonLines:
    binary = False

    def __init__(self, file: BinaryIO, columns: dict[str, str]) -> None:
        self._file = file

    @staticmethod
    def encode(row: Row, columns: dict[str, str]) -> bytes:
        return _json(row) + b"\n"

    def write(self, rows: Sequence[bytes]) -> None:
        self._file.write(b"".join(rows))

    def close(self) -> None:
        pass


class Parquet:
    binary = True

    def __init__(self, file: BinaryIO, columns: dict[str, str]) -> None:
        self._arrow, parquet = _pyarrow()
        arrow = self._arrow
        types = {
            **dict.fromkeys(("string", "json"), arrow.string()),
            "int": arrow.int64(),
            "ints": arrow.list_(arrow.int32()),
            "floats": arrow.list_(arrow.float64()),
            "bools": arrow.list_(arrow.bool_()),
            "strings": arrow.list_(arrow.string()),
        }
        self._schema = arrow.schema([(name, types[kind]) for name, kind in columns.items()])
        self._writer = parquet.ParquetWriter(file, self._schema, compression="zstd")
        self._held: list[Any] = []
        self._held_bytes = 0

    @staticmethod
    def encode(row: Row, columns: dict[str, str]) -> Row:
        """Parquet has no empty or open-ended object, and no lone surrogate."""
        encoded = dict(row)
        for name, kind in columns.items():
            if kind == "json":
                encoded[name] = _json(row[name]).decode()
            elif kind == "string":
                encoded[name] = _storable(row[name])
            elif kind == "strings":
                storable = {text: text and _storable(text) for text in set(row[name])}
                encoded[name] = [storable[text] for text in row[name]]
        return encoded

    def write(self, rows: Sequence[Row]) -> None:
        self._held.append(self._arrow.Table.from_pylist(list(rows), self._schema))
        self._held_bytes += self._held[-1].nbytes
        if self._held_bytes >= _ROW_GROUP_BYTES:
            self._flush()

    def close(self) -> None:
        try:
            self._flush()
        finally:
            self._writer.close()

    def _flush(self) -> None:
        held, self._held, self._held_bytes = self._held, [], 0
        if held:
            self._writer.write_table(self._arrow.concat_tables(held))


FORMATS: dict[str, type[JsonLines] | type[Parquet]] = {"jsonl": JsonLines, "parquet": Parquet}


def _json(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except TypeError:  # a lone surrogate in a label
        return json.dumps(value, separators=(",", ":")).encode()


def _storable(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()


def _pyarrow() -> tuple[Any, Any]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise UsageError("Parquet needs pyarrow: install streamtap's `parquet` extra") from error
    return pyarrow, pyarrow.parquet
