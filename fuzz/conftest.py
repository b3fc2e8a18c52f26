"""Hypothesis profiles: `quick` by default, and `deep` with `HYPOTHESIS_PROFILE=deep`."""

import os

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("fuzz.oracle", "fuzz.invariants")

# No deadline: a slow machine must not fail a proof.
_PATIENT = settings(deadline=None, suppress_health_check=[HealthCheck.too_slow], print_blob=True)

# Seeded, so the same examples run everywhere, and a failure in CI fails at home too.
settings.register_profile("quick", _PATIENT, max_examples=25, derandomize=True, database=None)
settings.register_profile("deep", _PATIENT, max_examples=300, derandomize=False)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))
