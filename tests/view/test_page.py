"""The report, in headless Chromium."""

import shutil

import pytest
from msgspec.structs import replace
from playwright.sync_api import sync_playwright

import streamtap
from tests.cli import run
from tests.records import record

from .conftest import HOSTILE

CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a ledger's page, and afterwards checks that it loaded nothing and logged nothing."""
    page, seen = browser.new_page(offline=True), []
    for event in ("pageerror", "console", "request"):
        page.on(event, lambda what: seen.append(getattr(what, "url", what)))

    def open_page(ledger):
        assert run("show", ledger, "--html", tmp_path / "page.html").returncode == 0
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield open_page
    assert seen == [(tmp_path / "page.html").as_uri()]
    page.close()


def test_the_summary_has_its_four_charts(show, ledger):
    verdicts, drift, versions, waits = show(ledger).locator(".chart").all()
    assert verdicts.locator("li").all_inner_texts() == ["exact\n3", "partial\n1"]
    assert drift.locator("li").all_inner_texts() == ["retokenised\n1"]
    assert versions.locator("li").all_inner_texts() == ["v1\n2", "v2\n4"]
    assert "Median" in waits.inner_text()


def test_hovering_shows_a_tokens_id_logprob_and_alternatives(show, ledger):
    page = show(ledger)
    page.locator(".token").first.hover()
    logprob = next(streamtap.read(ledger)).choices[0].logprobs[0]
    assert page.locator("#tip dd").all_inner_texts()[:2] == ["72", "0"]
    assert f"{logprob:.5g}" in page.inner_text("#tip") and page.locator("#tip li").count() == 2


def test_drift_gaps_and_weight_changes_are_drawn(show, ledger):
    page = show(ledger)
    parent, prompt = page.locator(".parting tr").all()
    assert parent.locator(".differs small").all_inner_texts()[:2] == ["72", "101"]
    assert str(*streamtap.testing.StubEngine.encode("Hello")) in prompt.inner_text()
    assert page.locator(".mark").all_inner_texts() == ["weights v1 → v2", "gap: 1 missing"]
    page.fill("#search", "partial")
    assert page.locator("h3:has-text('rollout')").all_inner_texts() == ["rollout gap"]


def test_a_models_text_stays_text(show, ledger):
    page = show(ledger)
    assert page.locator("img").count() == 0 and page.title() == "runs · streamtap"
    assert HOSTILE[:47] + r"\x1b[2J" in page.locator(".strip").last.inner_text()


def test_light_and_dark_differ(show, ledger):
    page, brightness = show(ledger), []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        brightness.append(int(colour[4:].split(",")[0]))
    assert brightness[0] > 200 and brightness[1] < 50


def test_a_large_ledger_keeps_its_troubled_call_and_says_what_it_left_out(show, tmp_path):
    sound = record([1], range(100))
    with streamtap.Ledger(tmp_path / "runs", commit_timeout=0) as ledger:
        for number in range(9_999):
            ledger.write(replace(sound, id=str(number), labels={"rollout": str(number // 10)}))
        ledger.write(record([1], [2], count=5, rollout="last"))
    page = show(tmp_path / "runs")
    assert "2,000 of 10,000 calls" in page.inner_text(".notice")
    assert (tmp_path / "page.html").stat().st_size < 5 * 2**20
    assert page.evaluate("document.querySelectorAll('*').length") < 20_000
    page.check("#troubled")
    assert "gap: 4 missing" in page.inner_text("#rollouts")
