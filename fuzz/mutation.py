"""Mutation testing with mutmut, in a copy of the checkout.

    python -m fuzz.mutation [SUBJECT ...] [--sample N [--seed N]] [--jobs N] [--keep FOLDER]

It prints each mutant that survives and the share that were killed, and fails if that is below
90% for any subject. Every mutant counts: none is set aside as equivalent, and one that no test
reaches has survived.

`--sample` tests a random part of each subject's mutants. Once tests have been written against a
sample's survivors, that sample flatters them: take the next figure with another `--seed`.

To see what new tests kill, name the same `--keep` folder again with `--survivors`. That runs
today's tests on the folder's survivors alone, and on its copy of the source.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
TARGET = 0.90


class Subject(NamedTuple):
    files: list[str]
    tests: list[str]
    left_out: Sequence[str] = ()


_DRIVER = [f"streamtap/stages/_{name}.py" for name in ("driver", "capture", "pipe", "detector")]
_DRIVER_TESTS = [
    *(f"tests/stages/test_{name}.py" for name in ("driver", "detector", "runs")),
    *(f"tests/test_{name}.py" for name in ("capture", "pipe", "bad_input")),
]
_SAMPLE_TESTS = ("origins", "recordings", "parents", "admission", "samples", "links", "unreceived")
_EPISODE_TESTS = ["tests/episodes/test_drops.py", "tests/messages/test_branches.py"]
_PREFIX = [f"streamtap/_rollouts/{name}.py" for name in ("prefix", "changes", "keys")]
_CHAT_TESTS = [
    "tests/dialects",
    *(f"tests/stages/test_{name}.py" for name in ("corpus", "engine_facts", "runs", "witnesses")),
    "tests/test_capture.py",
]
_STAGE_TESTS = [
    *("tests/stages", "tests/dialects", "tests/test_own_dialect.py"),
    *("tests/live/test_stored_errors.py", "tests/messages/test_storing.py"),
]
SUBJECTS = {
    "stages": Subject(["streamtap/stages/*"], _STAGE_TESTS, _DRIVER),
    "driver": Subject(_DRIVER, _DRIVER_TESTS),
    "chat": Subject(
        [f"streamtap/_wire/dialects/{name}" for name in ("openai_chat.py", "choices/*")],
        _CHAT_TESTS,
        ["*/choices/routing.py"],  # it serves `replay`, and has no part in reading a stream
    ),
    "samples": Subject(
        ["streamtap/_calls/*", "streamtap/_rollouts/*"],
        [*(f"tests/rollouts/test_{name}.py" for name in _SAMPLE_TESTS), *_EPISODE_TESTS],
        [*_PREFIX, "*/drift.py"],  # which only gives advice
    ),
    "prefix": Subject(_PREFIX, ["tests/rollouts/test_changes.py", "tests/rollouts/test_prefix.py"]),
}
_CONFIG = """
[tool.mutmut]
source_paths = ["streamtap"]
also_copy = ["examples"]
only_mutate = {files}
do_not_mutate = {left_out}
pytest_add_cli_args_test_selection = {tests}
pytest_add_cli_args = ["-p", "anyio", "-p", "no:cacheprovider", "--assert=plain", "--tb=no"]
# An endless loop is waited on for this many times the sum of the constant and its tests' seconds.
timeout_multiplier = 4.0
timeout_constant = 5.0
"""
# mutmut keeps the exit code of each mutant's test run. Any other code counts as a survivor.
_OUTCOMES = {1: "killed", -24: "timed out", 36: "timed out"}


def _copy(name, copy):
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / name, copy / name, ignore=ignore, dirs_exist_ok=name == "tests")


def _set_up(subject, copy):
    _copy("streamtap", copy)
    _copy("examples", copy)  # some tests run one
    config = _CONFIG.format(**{key: json.dumps(value) for key, value in subject._asdict().items()})
    (copy / "pyproject.toml").write_text((ROOT / "pyproject.toml").read_text() + config)


def _run_mutmut(copy, jobs, mutants=(), *, harmless=None):
    """Test the mutants named, or all. It may fail only with the `harmless` message."""
    command = [sys.executable, "-m", "mutmut", "run", "--max-children", str(jobs), *mutants]
    # pytest starts anew for each mutant, and would search every installed package for plugins.
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run = subprocess.run(command, cwd=copy, env=env, capture_output=True, text=True, check=False)
    if run.returncode and not (harmless and harmless in run.stderr):
        sys.exit(f"mutmut failed:\n{run.stdout[-3000:]}{run.stderr[-3000:]}")


def _exit_codes(copy):
    """Of every mutant, by its name. One that has not been tested has None."""
    return {
        mutant: code
        for path in sorted((copy / "mutants").rglob("*.py.meta"))
        for mutant, code in json.loads(path.read_text())["exit_code_by_key"].items()
    }


def _run(subject, copy, options):
    """Test the mutants that the options ask for, and return the names of those that count."""
    _copy("tests", copy)
    if options.survivors:
        tested = {mutant: code for mutant, code in _exit_codes(copy).items() if code is not None}
        if survivors := [mutant for mutant, code in tested.items() if code not in _OUTCOMES]:
            _run_mutmut(copy, options.jobs, survivors)
        return list(tested)
    _set_up(subject, copy)
    if not options.sample:
        _run_mutmut(copy, options.jobs)
        return list(_exit_codes(copy))
    # mutmut has no command that only makes the mutants, but makes them before it looks for one.
    _run_mutmut(copy, options.jobs, ["none"], harmless="nothing matches")
    mutants = sorted(_exit_codes(copy))
    sample = random.Random(options.seed).sample(mutants, min(options.sample, len(mutants)))
    _run_mutmut(copy, options.jobs, sample)
    return sample


def _test(name, folder, options):
    """Print the subject's survivors and its share killed, and return that share."""
    mutants = _run(SUBJECTS[name], folder / name, options)
    codes = _exit_codes(folder / name)
    outcomes = {mutant: _OUTCOMES.get(codes[mutant], "survived") for mutant in sorted(mutants)}
    for mutant, outcome in outcomes.items():
        if outcome == "survived":
            print("survived:", mutant)
    counts = Counter(outcomes.values())
    rate = 1 - counts["survived"] / len(outcomes)
    shares = ", ".join(f"{n} {what}" for what, n in counts.items())
    tested = f"{len(outcomes)} of {len(codes)} mutants"
    print(f"{name}: {tested}: {shares}. {rate:.1%} were killed or timed out", flush=True)
    return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("subjects", nargs="*", help=f"of {', '.join(SUBJECTS)}; by default all")
    parser.add_argument("--jobs", type=int, default=1, help="mutants to test at once")
    parser.add_argument("--keep", type=Path, help="work in this new folder, for `mutmut show`")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--sample", type=int, metavar="N", help="test N mutants of each subject")
    which.add_argument("--survivors", action="store_true", help="test those in --keep again")
    parser.add_argument("--seed", type=int, default=0, help="which sample to take")
    options = parser.parse_args()
    if options.sample is not None and options.sample < 1:
        parser.error("--sample must be at least 1")
    if unknown := set(options.subjects) - set(SUBJECTS):
        parser.error(f"unknown subject: {', '.join(sorted(unknown))}")
    names = options.subjects or list(SUBJECTS)
    for name in names:
        kept = options.keep is not None and (options.keep / name).exists()
        if options.survivors and not kept:
            parser.error(f"--survivors needs the --keep folder of an earlier run of {name}")
        if kept and not options.survivors:
            parser.error(f"{options.keep / name} exists: add --survivors, or name a new folder")
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.keep or Path(temporary)
        rates = [_test(name, folder, options) for name in names]
    return int(min(rates) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
