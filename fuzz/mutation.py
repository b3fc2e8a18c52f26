"""Mutation testing with mutmut, in a copy of the checkout.

    python -m fuzz.mutation [SUBJECT ...] [--jobs N] [--keep FOLDER]

It prints each mutant that survives and the share that were killed, and fails if that is below
90% for any subject. Every mutant counts: none is set aside as equivalent, and one that no test
reaches has survived.
"""

import argparse
import json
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
_SAMPLE_TESTS = ("sources", "recordings", "parents", "admission", "samples", "links")
_PREFIX = [f"streamtap/_rollouts/{name}.py" for name in ("prefix", "changes", "keys")]
_CHAT_TESTS = [
    "tests/dialects",
    *(f"tests/stages/test_{name}.py" for name in ("corpus", "engine_facts", "runs", "witnesses")),
    "tests/test_capture.py",
]
SUBJECTS = {
    "stages": Subject(["streamtap/stages/*"], ["tests/stages"], _DRIVER),
    "driver": Subject(_DRIVER, _DRIVER_TESTS),
    "chat": Subject(
        [f"streamtap/_wire/dialects/{name}" for name in ("openai_chat.py", "choices/*")],
        _CHAT_TESTS,
        ["*/choices/cues.py"],  # it serves `replay`, and has no part in reading a stream
    ),
    "samples": Subject(
        ["streamtap/_rollouts/*"],
        [f"tests/rollouts/test_{name}.py" for name in _SAMPLE_TESTS],
        [*_PREFIX, "*/drift.py"],  # which only gives advice
    ),
    "prefix": Subject(_PREFIX, ["tests/rollouts/test_changes.py", "tests/rollouts/test_prefix.py"]),
}
_CONFIG = """
[tool.mutmut]
source_paths = ["streamtap"]
only_mutate = {files}
do_not_mutate = {left_out}
pytest_add_cli_args_test_selection = {tests}
pytest_add_cli_args = ["-p", "no:hypothesispytest", "--assert=plain", "--tb=no"]
"""
# mutmut keeps the exit code of each mutant's test run. Any other code counts as a survivor.
_OUTCOMES = {1: "killed", -24: "timed out", 36: "timed out"}


def _run_mutmut(subject, copy, jobs):
    for name in ("streamtap", "tests"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    config = _CONFIG.format(**{key: json.dumps(value) for key, value in subject._asdict().items()})
    (copy / "pyproject.toml").write_text((ROOT / "pyproject.toml").read_text() + config)
    command = [sys.executable, "-m", "mutmut", "run", "--max-children", str(jobs)]
    run = subprocess.run(command, cwd=copy, capture_output=True, text=True, check=False)
    if run.returncode:
        sys.exit(f"mutmut failed:\n{run.stdout[-3000:]}{run.stderr[-3000:]}")


def _outcomes(copy):
    return {
        mutant: _OUTCOMES.get(code, "survived")
        for path in sorted((copy / "mutants").rglob("*.py.meta"))
        for mutant, code in json.loads(path.read_text())["exit_code_by_key"].items()
    }


def _test(name, folder, jobs):
    """Print the subject's survivors and its share killed, and return that share."""
    _run_mutmut(SUBJECTS[name], folder / name, jobs)
    outcomes = _outcomes(folder / name)
    for mutant, outcome in outcomes.items():
        if outcome == "survived":
            print("survived:", mutant)
    counts = Counter(outcomes.values())
    rate = 1 - counts["survived"] / len(outcomes)
    shares = ", ".join(f"{n} {what}" for what, n in counts.items())
    print(f"{name}: {len(outcomes)} mutants: {shares}. {rate:.1%} were killed or timed out")
    return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("subjects", nargs="*", help=f"of {', '.join(SUBJECTS)}; by default all")
    parser.add_argument("--jobs", type=int, default=1, help="mutants to test at once")
    parser.add_argument("--keep", type=Path, help="work in this new folder, for `mutmut show`")
    options = parser.parse_args()
    if unknown := set(options.subjects) - set(SUBJECTS):
        parser.error(f"unknown subject: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.keep or Path(temporary)
        rates = [_test(name, folder, options.jobs) for name in options.subjects or SUBJECTS]
    return int(min(rates) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
