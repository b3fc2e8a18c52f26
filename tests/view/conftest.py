import shutil

import pytest
from playwright.sync_api import sync_playwright

import streamtap
from streamtap._cli import main
from streamtap.testing import StubReply
from tests.ledger.stores import write
from tests.rollouts.agent import ask, said, user

from .runs import long_episode

HOSTILE = '</script><img src=x onerror="document.title=1">\x1b[2J\x9b\u202e[bold]'

CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)


@pytest.fixture(scope="package")
def ledger(tmp_path_factory):
    """A drift and a weight change in one rollout, a gap in another, and hostile text in a third.

    Beside it, the ledger `reasoning` has a client that dropped a reply's reasoning.
    """
    path = tmp_path_factory.mktemp("view") / "runs"
    spelled = StubReply(token_ids=list(b"Hello"), weight_versions={0: "v1", 2: "v2"})
    running = {"include_usage": True, "continuous_usage_stats": True}
    dropping = StubReply("The quiet fox", fault="drop", fault_at=1)
    records = [
        ask([user("Hi")], spelled, rollout="drift", return_weight_versions=True, top_logprobs=2),
        ask([user("Hi"), said("Hello"), user("More")], rollout="drift"),
        ask([user("Hi")], dropping, rollout="gap", labels={"env": "b"}, stream_options=running),
        ask([user("Hi")], HOSTILE, rollout=HOSTILE),
    ]
    write(path, records)
    thought = ask([user("Hi")], StubReply("Hello", reasoning="The quiet fox finds the river " * 4))
    forgot = ask([user("Hi"), said("Hello"), user("More")])
    write(path.with_name("reasoning"), [thought, forgot])
    return path


@pytest.fixture(scope="package")
def episode(tmp_path_factory):
    return long_episode(tmp_path_factory.mktemp("episode") / "runs")


@pytest.fixture(scope="module")
def tab(ledger):  # the ledger first, as making it needs an event loop of its own
    """One for all tests, as each new one starts a process. It comes with all that it has seen."""
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        page, seen = playwright.chromium.launch(executable_path=CHROMIUM).new_page(offline=True), []
        for event in ("pageerror", "console", "request"):
            page.on(event, lambda what: seen.append(getattr(what, "url", what)))
        yield page, seen


@pytest.fixture
def show(tab, tmp_path):
    """Opens a ledger's page, and afterwards checks that it loaded nothing and logged nothing."""
    page, seen = tab
    page.set_viewport_size({"width": 1280, "height": 720})
    page.mouse.move(0, 0)
    seen.clear()

    def open_page(ledger, *flags):
        flags = [*map(str, flags), "--html", str(tmp_path / "page.html")]
        assert main(["show", str(ledger), *flags]) == 0
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield open_page
    assert set(seen) == {(tmp_path / "page.html").as_uri()}


@pytest.fixture
def show_records(show, tmp_path):
    def open_page(*records):
        with streamtap.Ledger(tmp_path / "runs", commit_timeout=0) as ledger:
            for it in records:
                ledger.write(it)
        return show(tmp_path / "runs")

    return open_page
