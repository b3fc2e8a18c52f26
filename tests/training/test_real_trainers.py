"""Opt-in: rows in the trainers' own code. `docs/training.md` says how to run it."""

import os
import subprocess
from pathlib import Path

import pytest

PYTHON = os.environ.get("STREAMTAP_TRAINER_PYTHON")
ROOT = Path(__file__).parents[2]
QUIET = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}


@pytest.mark.skipif(not PYTHON, reason="STREAMTAP_TRAINER_PYTHON is not set")
@pytest.mark.parametrize("program", ["trl_steps", "trl_sft", "verl_rows"])
def test_in_the_trainers_own_python(program, tmp_path):
    environment = os.environ | QUIET | {"PYTHONPATH": str(ROOT)}
    script = Path(__file__).with_name(f"{program}.py")
    subprocess.run([PYTHON, script], cwd=tmp_path, env=environment, check=True)
