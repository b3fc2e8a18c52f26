import os
import tempfile

import pytest

# Many tests start a process. With this set, each would compile the whole package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture(scope="session", autouse=True)
def own_temporary_folder(tmp_path_factory):
    """The caches of the ledgers that tests read lie there, and go with the run's other files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", folder := str(tmp_path_factory.mktemp("t", numbered=False)))
        patch.setattr(tempfile, "tempdir", folder)
        yield


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(params=["runs", "runs.db"])
def path(request, tmp_path):
    """Where a ledger of each kind can be made."""
    return tmp_path / request.param
