"""Rows as JSON Lines or Parquet. A worker encodes each row, and one process writes them."""

import json
import tempfile
from collections.abc import Sequence
from typing import Any, BinaryIO

from .._core.errors import UsageError
from .._core.json import dumps
from .._core.workers import batched
from .shapes import Row, Shape

_ROW_GROUP_BYTES = 16 << 20


class JsonLines:
    binary = False

    def __init__(self, file: BinaryIO, shape: Shape) -> None:
        self._file = file

    @staticmethod
    def encode(row: Row, shape: Shape, *, has_nan: bool) -> bytes:
        return _json(row, has_nan) + b"\n"

    def write(self, rows: Sequence[bytes]) -> None:
        self._file.write(b"".join(rows))

    def finish(self) -> None:
        pass

    def close(self) -> None:
        pass


class Parquet:
    """The file has an optional column only if some row has it.

    That is known only after the last row, and a Parquet writer needs its columns before the
    first. So the rows wait in a temporary file.
    """

    binary = True

    def __init__(self, file: BinaryIO, shape: Shape) -> None:
        self._arrow, self._parquet = _pyarrow()
        arrow = self._arrow
        types = {
            **dict.fromkeys(("string", "json"), arrow.string()),
            "int": arrow.int64(),
            "float": arrow.float64(),
            "ints": arrow.list_(arrow.int32()),
            "floats": arrow.list_(arrow.float64()),
            "bools": arrow.list_(arrow.bool_()),
            **dict.fromkeys(("strings", "objects"), arrow.list_(arrow.string())),
            "bool": arrow.bool_(),
            "named_strings": arrow.map_(arrow.string(), arrow.string()),
            "named_floats": arrow.map_(arrow.string(), arrow.float64()),
        }
        columns = shape.columns | shape.optional
        self._file, self._used = file, set(shape.columns)
        self._names = {name: set[str]() for name, kind in columns.items() if "named" in kind}
        self._objects = [name for name, kind in columns.items() if kind == "objects"]
        self._schema = arrow.schema([(name, types[kind]) for name, kind in columns.items()])
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        options = arrow.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        self._waiting = arrow.ipc.new_stream(self._spool, self._schema, options=options)

    @staticmethod
    def encode(row: Row, shape: Shape, *, has_nan: bool) -> Row:
        """Parquet has no empty or open-ended object, and no lone surrogate."""
        encoded, columns = dict(row), shape.columns | shape.optional
        for name, value in row.items():
            kind = None if value is None else columns[name]
            if kind == "json":
                encoded[name] = _json(value, has_nan).decode()
            elif kind == "string":
                encoded[name] = _storable(value)
            elif kind == "strings":
                storable = {text: text and _storable(text) for text in set(value)}
                encoded[name] = [storable[text] for text in value]
            elif kind == "objects":
                encoded[name] = [dumps(item).decode() for item in value]
            elif kind == "named_strings":
                encoded[name] = {_storable(key): _storable(it) for key, it in value.items()}
            elif kind == "named_floats":
                encoded[name] = {_storable(key): it for key, it in value.items()}
        return encoded

    def write(self, rows: Sequence[Row]) -> None:
        self._used.update(*rows)
        for column, names in self._names.items():
            names.update(*(row[column] for row in rows))
        self._waiting.write_table(self._arrow.Table.from_pylist(list(rows), self._schema))

    def finish(self) -> None:
        self._waiting.close()
        self._spool.seek(0)
        schema = self._final(self._arrow.RecordBatch.from_pylist([], self._schema)).schema
        parts = map(self._final, self._arrow.ipc.open_stream(self._spool))
        with self._parquet.ParquetWriter(self._file, schema, compression="zstd") as writer:
            for group in batched(parts, lambda part: part.nbytes, _ROW_GROUP_BYTES):
                writer.write_table(self._arrow.Table.from_batches(group))

    def _final(self, part: Any) -> Any:
        """Labels and rewards wait as maps, and become structs, so that each name is a column."""
        columns = {name: part[name] for name in part.schema.names if name in self._used}
        for column, names in self._names.items():
            waiting = columns.pop(column)
            if names:  # Parquet has no empty struct
                each = [self._arrow.compute.map_lookup(waiting, it, "last") for it in sorted(names)]
                columns[column] = self._arrow.StructArray.from_arrays(each, sorted(names))
        for column in self._objects:  # with Parquet's JSON type, readers give them as objects
            columns[column] = columns[column].cast(self._arrow.list_(self._arrow.json_()))
        return self._arrow.record_batch(columns)

    def close(self) -> None:
        self._spool.close()


FORMATS: dict[str, type[JsonLines] | type[Parquet]] = {"jsonl": JsonLines, "parquet": Parquet}


def _json(value: Any, has_nan: bool) -> bytes:
    # `dumps` writes NaN as null, which a trainer's list of floats refuses.
    return json.dumps(value, separators=(",", ":")).encode() if has_nan else dumps(value)


def _storable(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()


def _pyarrow() -> tuple[Any, Any]:
    try:
        import pyarrow
        import pyarrow.compute
        import pyarrow.parquet
    except ImportError as error:
        raise UsageError("Parquet needs pyarrow: install streamtap's `parquet` extra") from error
    return pyarrow, pyarrow.parquet
