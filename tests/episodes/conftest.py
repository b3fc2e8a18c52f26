import pytest

import streamtap


@pytest.fixture(params=["runs", "runs.db"])
def path(request, tmp_path):
    return tmp_path / request.param


@pytest.fixture
def ledger(path):
    with streamtap.Ledger(path, strict=True, commit_timeout=60) as ledger:
        yield ledger


@pytest.fixture
def other(path):
    """A second writer, which shares only the storage with the first."""
    with streamtap.Ledger(path, strict=True, commit_timeout=60) as ledger:
        yield ledger
