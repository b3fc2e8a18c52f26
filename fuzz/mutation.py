"""Mutation testing of the parser, merger and reconciler, with mutmut, in a copy of the checkout.

    python -m fuzz.mutation [--jobs N] [--keep FOLDER]

It prints each mutant that survives and the share that were killed, and fails below 90%. Every
mutant counts: none is set aside as equivalent, and one that no test reaches has survived.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parent.parent
TARGET = 0.90
_CONFIG = """
[tool.mutmut]
source_paths = ["streamtap"]
only_mutate = ["streamtap/stages/*"]
do_not_mutate = ["*/_pipe.py", "*/_detector.py"]
pytest_add_cli_args_test_selection = ["tests/stages"]
pytest_add_cli_args = ["-p", "no:hypothesispytest", "-p", "no:anyio", "--assert=plain", "--tb=no"]
"""
# mutmut keeps the exit code of each mutant's test run. Any other code counts as a survivor.
_OUTCOMES = {1: "killed", -24: "timed out", 36: "timed out"}


def _run_mutmut(copy, jobs):
    for name in ("streamtap", "tests"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    (copy / "pyproject.toml").write_text((ROOT / "pyproject.toml").read_text() + _CONFIG)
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


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--jobs", type=int, default=1, help="mutants to test at once")
    parser.add_argument("--keep", type=Path, help="work in this new folder, for `mutmut show`")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        copy = options.keep or Path(folder)
        _run_mutmut(copy, options.jobs)
        outcomes = _outcomes(copy)
    for mutant, outcome in outcomes.items():
        if outcome == "survived":
            print("survived:", mutant)
    counts = Counter(outcomes.values())
    rate = 1 - counts["survived"] / len(outcomes)
    print(f"{len(outcomes)} mutants:", ", ".join(f"{n} {what}" for what, n in counts.items()))
    print(f"{rate:.1%} were killed or timed out")
    return int(rate < TARGET)


if __name__ == "__main__":
    sys.exit(main())
