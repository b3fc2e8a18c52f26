import os

import pytest

# Many tests start a process. With this set, each would compile the whole package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(params=["runs", "runs.db"])
def path(request, tmp_path):
    """Where a ledger of each kind can be made."""
    return tmp_path / request.param
