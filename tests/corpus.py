"""The recorded streams under `data/`, and the comparison of a record with what a case expects."""

import json
import math
from pathlib import Path
from typing import NamedTuple

import msgspec

import streamtap

DATA = Path(__file__).parent / "data"


class Case(NamedTuple):
    name: str
    path: Path
    body: bytes
    request: dict | None
    expected: dict


def load_case(folder):
    path = next(folder.glob("stream.*"))
    request = folder / "request.json"
    return Case(
        folder.name,
        path,
        path.read_bytes(),
        json.loads(request.read_bytes()) if request.exists() else None,
        json.loads((folder / "expected.json").read_bytes()),
    )


CASES = {
    path.parent.name: load_case(path.parent) for path in sorted(DATA.glob("*/*/expected.json"))
}


def capture(*chunks, **options):
    """The record of a body, captured strictly."""
    recorder = streamtap.Capture(strict=True, **options)
    for chunk in chunks:
        recorder.feed(chunk)
    return recorder.close()


def timeless(record):
    """A record without what differs between two captures of the same stream."""
    return msgspec.structs.replace(
        record, id="", source=None, started_at=0.0, first_token_at=None, ended_at=None
    )


def codes(record):
    return [finding.code for finding in record.findings]


def assert_as_expected(record, case):
    as_json = case.expected.get("extra", {}).get("compare_arguments_as_json", False)
    expected = case.expected["record"]
    assert _project(record, expected, as_json) == expected


def _project(actual, expected, arguments_as_json, name=""):
    """The parts of `actual` that `expected` speaks of, with allowed differences smoothed over."""
    if name == "verdict" and isinstance(expected, list) and actual in expected:
        return expected
    if name == "arguments" and arguments_as_json and json.loads(actual) == json.loads(expected):
        return expected
    if actual is None:
        return None
    if isinstance(expected, dict):
        return {
            k: _project(getattr(actual, k), v, arguments_as_json, k) for k, v in expected.items()
        }
    if isinstance(expected, list) and not isinstance(actual, str) and len(actual) == len(expected):
        return [_project(a, e, arguments_as_json) for a, e in zip(actual, expected, strict=True)]
    if isinstance(actual, float) and expected is None:
        return None if math.isnan(actual) else actual
    if isinstance(actual, float) and math.isclose(actual, expected, rel_tol=1e-6):
        return expected  # servers print float32 values in a long and a short form
    return actual
