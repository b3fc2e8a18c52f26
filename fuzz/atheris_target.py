"""Coverage-guided fuzzing of the parser, the dialects and the log reader.

    python -m fuzz.atheris_target -max_total_time=1200 [CORPUS_FOLDER]

Flags are libFuzzer's. An input is one byte that says how to read it, then a body or a log file.
One that fails is saved as `crash-*`; pass that file in place of the folder to run it again.
"""

import json
import re
import sys
import tempfile
from pathlib import Path
from random import Random

import atheris

with atheris.instrument_imports(include=["streamtap"]):
    import streamtap._live
    import streamtap._replay  # noqa: F401 (the package imports these lazily, too late to instrument)

import yaml
from hypothesis import Phase, find, settings

from tests.corpus import DATA
from tests.replay import test_archives, test_refusals, test_wrapped

from .calls import calls
from .damage import frames_of, spoil_a_value
from .encoders import WIRES
from .framing import cut
from .invariants import check_body, check_log

MAX_BYTES = 8192
AS_LOG = 0x80
_DIALECTS = [*[None] * 7, *sorted({wire.dialect for wire in WIRES.values()})]
_READ_SIZES = [[MAX_BYTES], [1, 0, 2, 300], [97], [3, 1000]]
_JSON_LINE = re.compile(rb"[{\[].*[}\]]")


def check(data):
    how, content = data[0] if data else 0, data[1:]
    if how & AS_LOG:
        check_log(content)
    else:
        chunks = cut(content, _READ_SIZES[how >> 4 & 3])
        check_body(chunks, dialect=_DIALECTS[how & 15], request={"echo": 1} if how & 64 else None)


def mutate(data, max_size, seed):
    """Changes to bytes seldom leave valid JSON, so half of the time change a value instead."""
    random = Random(seed)
    if random.random() < 0.5 and (lines := list(_JSON_LINE.finditer(data, 1))):
        line = random.choice(lines)
        try:
            payload = json.loads(line[0])
            spoil_a_value(payload, random)
            changed = json.dumps(payload, separators=(",", ":")).encode()
        except (ValueError, RecursionError):
            return atheris.Mutate(data, max_size)
        return (data[: line.start()] + changed + data[line.end() :])[:max_size]
    return atheris.Mutate(data, max_size)


def _seeds():
    """The test data, and a drawn stream from each encoder, as some dialects have no recording."""
    for path in sorted(DATA.rglob("*")):
        if path.is_file() and path.name not in ("expected.json", "request.json"):
            frames = frames_of(path.read_bytes())
            yield b"".join(frames if len(frames) < 9 else frames[:4] + frames[-4:])
    first = settings(phases=[Phase.generate], derandomize=True, database=None)
    for wire in WIRES.values():
        call = find(calls(wire), lambda call: 3 < len(call.generation.steps) < 9, settings=first)
        yield call.body
        if wire.whole:
            yield call.whole_body


def _log_seeds():
    """A log in each form that is read or refused, as chance would never find them."""
    body = test_wrapped.BODY
    yield from (wrap(body) for wrap in test_wrapped.WRAPPERS.values())
    yield from (
        log.encode() if isinstance(log, str) else log for log, _ in test_refusals.REFUSED.values()
    )
    yield from map(test_refusals.backwards, test_refusals.STREAMS)
    yield test_wrapped.jsonl(*test_wrapped.BATCH_ROWS)
    yield test_wrapped.jsonl({"request": test_wrapped.REQUEST, "response": body.decode()})
    begun = test_archives.call("/v1/responses", test_archives.response("queued"))
    fetched = test_archives.call(
        "/v1/responses/r1", test_archives.response("completed", "a"), "GET"
    )
    yield test_archives.har(begun, test_archives.PLAIN, fetched, indent=None)
    one = test_archives.interaction({"string": body})
    yield yaml.dump({"interactions": [one, one]}).encode()


def main():
    with tempfile.TemporaryDirectory() as folder:
        for number, seed in enumerate(_seeds()):
            for how in (0, AS_LOG):
                Path(folder, f"{number}-{how}").write_bytes(bytes([how]) + seed)
        for number, seed in enumerate(_log_seeds()):
            Path(folder, f"log-{number}").write_bytes(bytes([AS_LOG]) + seed)
        replaying = any(Path(argument).is_file() for argument in sys.argv[1:])
        defaults = [f"-max_len={MAX_BYTES}", "-timeout=30", "-print_final_stats=1"]
        arguments = [sys.argv[0], *defaults, *sys.argv[1:], *[folder] * (not replaying)]
        atheris.Setup(arguments, check, custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
