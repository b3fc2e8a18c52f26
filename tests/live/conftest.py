import ssl
from functools import partial

import httpx
import httpx2
import pytest

from tests.engines.serving import serve

from .engine import WatchedEngine
from .hosts import HOSTS, open_host
from .server import running
from .streams import Store


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "ledger")
    yield store
    store.ledger.close()


@pytest.fixture
def server():
    with running() as server:
        yield server


@pytest.fixture(scope="module")  # no longer: other modules move the clock that its timers go by
def served_engine():
    engine = WatchedEngine()
    with serve(engine) as engine.url:
        yield engine


@pytest.fixture
def engine(served_engine):
    served_engine.reset()
    return served_engine


@pytest.fixture(params=HOSTS)
def host(request, engine, store):
    return partial(open_host, request.param, engine, store.ledger)


@pytest.fixture(params=[httpx, httpx2], ids=lambda library: library.__name__)
def library(request):
    return request.param


@pytest.fixture(autouse=True)
def no_certificates(monkeypatch):
    """Every new client loads the system's certificates, which takes longer than its test."""
    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", lambda *args, **kwargs: None)
