"""The report's calls and tokens, in headless Chromium."""

from pathlib import Path

import pytest
from msgspec.structs import replace

import streamtap
from tests.cli import run
from tests.corpus import capture
from tests.records import record
from tests.wire import DONE, chunk, sse, usage

from .conftest import HOSTILE

STREAMS = Path(__file__).parent.parent / "data" / "page"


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
    assert page.locator(".differs:first-child small").all_inner_texts()[:2] == ["72", "101"]
    hello = str(*streamtap.testing.StubEngine.encode("Hello"))
    assert page.locator(".differs:last-child").first.inner_text() == hello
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


def test_a_large_ledger_keeps_some_of_each_trouble_and_says_what_it_left_out(
    show_records, tmp_path
):
    short = record([1], range(3), count=4)
    many = [
        replace(short, id=str(n), response_id=None, labels={"rollout": str(n // 10)})
        for n in range(5_499)
    ]
    logits = record([1], [2], rollout="last")
    logits = replace(logits, findings=(streamtap.Finding("logprob_invalid", "A logit."),))
    page = show_records(*many, logits)
    assert "all 551 rollouts and 5,000 of 5,500 calls" in page.inner_text("#notices")
    assert (tmp_path / "page.html").stat().st_size < 7 * 2**20
    assert page.evaluate("document.querySelectorAll('*').length") < 20_000
    page.fill("#search", "logprob_invalid")
    assert "A logit." in page.inner_text("#rollouts") and page.locator(".token").count() == 1
    page.fill("#search", "rollout=540")
    assert "does not list 500 calls" in page.inner_text("#account")
    assert "--rollout 540" in page.inner_text("#rollouts")


def test_a_right_to_left_reply_is_whole_and_its_tokens_run_from_the_right(show):
    (reply,) = streamtap.replay(STREAMS / "hebrew.sse")
    page = show(STREAMS / "hebrew.sse")
    assert page.locator(".passage pre").text_content() == reply.choices[0].text
    first, second = (page.locator(".token").nth(at).bounding_box()["x"] for at in (0, 1))
    assert first > second


@pytest.mark.parametrize("lead", [[], ["<think>"]])
def test_digits_english_and_hebrew_each_keep_their_own_order(show_records, lead):
    pieces = [*lead, "של", "ום", " ", "2", "0", "2", "4", " עו", "לם", " Py", "thon"]
    (choice,) = (mixed := record([1], range(len(pieces)), text="".join(pieces))).choices
    page = show_records(replace(mixed, choices=(replace(choice, tokens=tuple(pieces)),)))
    x = [token.bounding_box()["x"] for token in page.locator(".token").all()][len(lead) :]
    assert x[3] < x[4] < x[5] < x[6] and x[9] < x[10]
    assert x[0] > x[1] > x[6] and x[3] > x[8]


def test_an_emoji_that_is_split_over_tokens_is_shown_whole(show_records):
    pieces = ["", "👩", "\u200d", "", "👧"]
    (choice,) = (split := record([1], range(5), text="".join(pieces))).choices
    page = show_records(replace(split, choices=(replace(choice, tokens=tuple(pieces)),)))
    assert page.inner_text(".passage pre") == "👩\u200d👧"


@pytest.mark.parametrize("name", ["top20.sse", "rare.sse"])
def test_hovering_shows_all_twenty_alternatives(show, name):
    page = show(STREAMS / name)
    page.locator(".token").first.hover()
    assert page.locator("#tip li").count() == 20


def test_hovering_counts_the_alternatives_that_do_not_fit(show_records):
    (choice,) = (sound := record([1], [2])).choices
    top = tuple(streamtap.Alternative(str(n), -1.0) for n in range(31))
    page = show_records(replace(sound, choices=(replace(choice, top_logprobs=(top,)),)))
    page.locator(".token").hover()
    assert page.inner_text("#tip").endswith("10 more")


def test_an_exact_call_that_is_not_trained_on_says_why_and_is_troubled(show_records):
    bare = chunk(token_ids=[5], finish="stop") | {"prompt_token_ids": [3]}
    page = show_records(
        record([1], [2], rollout="sound"),
        record([2], [2], finish="abort", rollout="aborted"),
        capture(sse(bare, usage(1, 1)) + DONE, labels={"rollout": "bare"}),
    )
    page.check("#troubled")
    assert page.locator(".finding code").all_inner_texts() == ["aborted", "misaligned"]
    assert "stopped from outside" in page.inner_text("#rollouts")
    assert page.locator("#rollouts .good, .trained").count() == 0


def test_every_long_partial_call_has_its_finding_and_its_last_tokens(show_records):
    short = record([1], range(2000))
    top = (tuple(streamtap.Alternative(str(n), -1.0) for n in range(2)),) * 2000
    finding = streamtap.Finding("tokens_missing", "One never came.", 0)
    short = replace(
        short,
        findings=(finding,),
        choices=(replace(short.choices[0], verdict="partial", top_logprobs=top),),
    )
    page = show_records(*(replace(short, id=f"c{n}", response_id=f"r{n}.") for n in range(30)))
    page.fill("#search", "r29.")
    assert "One never came." in page.inner_text("#rollouts")
    page.locator(".token").last.focus()
    assert page.locator("#tip dd").first.inner_text() == "1999"


def test_the_one_troubled_choice_of_many_is_shown(show_records):
    (choice,) = (sound := record([1], range(20))).choices
    choices = [
        replace(choice, index=n, verdict="partial" if n == 99 else "exact") for n in range(100)
    ]
    page = show_records(replace(sound, choices=tuple(choices)))
    assert page.locator(".choice h4").last.inner_text().split() == [
        "Choice",
        "99",
        "not",
        "trained:",
        "partial",
    ]
    assert "36 choices" in page.inner_text(".detail")


def test_the_page_names_its_filter(show, ledger):
    assert not show(ledger).is_visible("#scope")
    assert "Filtered by --verdict partial" in show(ledger, "--verdict", "partial").inner_text(
        "#scope"
    )


def test_back_applies_the_filter_again(show, ledger):
    page = show(ledger)
    page.fill("#search", "partial")
    page.goto("about:blank")
    page.go_back()
    assert (page.input_value("#search"), page.locator(".call").count()) == ("partial", 1)


def test_a_long_reply_with_no_ids_shows_its_end_and_unfolds(show_records):
    text = " ".join(f"word{n}" for n in range(3000))
    page = show_records(capture(sse(chunk(text=text, finish="stop")) + DONE))
    shown = page.locator(".passage pre")
    assert shown.inner_text().endswith("word2999") and "more characters" in shown.inner_text()
    assert shown.evaluate("box => box.scrollHeight <= box.clientHeight")
    page.click(".passage button")
    assert shown.inner_text() == text


def test_a_drift_after_dropped_reasoning_has_both_sides_on_a_narrow_screen(show, ledger):
    page = show(ledger.with_name("reasoning"))
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.locator(".differs:last-child").count() >= 3
    boxes = [cell.bounding_box() for cell in page.locator(".cell").all()]
    assert all(box["x"] + box["width"] <= 390 for box in boxes)


def test_the_token_after_a_gap_has_its_own_position(show, ledger):
    page = show(ledger, "--rollout", "gap")
    page.locator(".mark.gap + .token").hover()
    assert page.locator("#tip dd").nth(1).inner_text() == "2"


def test_search_finds_response_ids_models_and_versions(show_records):
    plain = record([1], [2])
    named = replace(record([2], [3], version="v77"), model="judge", response_id="resp-9")
    page = show_records(plain, named)
    for word in ("v77", "judge", "resp-9"):
        page.fill("#search", word)
        assert page.locator(".line code").all_inner_texts() == [named.id[-8:]]


def test_a_group_is_found_although_its_calls_name_only_their_rollout(show, tmp_path):
    with streamtap.Ledger(tmp_path / "runs") as ledger:
        for id, group in enumerate(["step1/sums", "step1/maps"]):
            episode = ledger.episode(rollout=str(id), group=group)
            ledger.write(replace(record([1], [id], rollout=str(id)), response_id=str(id)))
            episode.finish()
    page = show(tmp_path / "runs")
    page.fill("#search", "step1/maps")
    assert page.locator(".rollout h3").all_inner_texts() == ["rollout 1"]
    page = show(tmp_path / "runs", "--label", "group=step1/sums")
    assert page.locator(".rollout h3").all_inner_texts() == ["rollout 0"]


def test_rewards_groups_warnings_and_supply_are_drawn(show, tmp_path):
    rewards = {"step2/a": [0, 1], "step10/a": [1, 1], "step2/b": [0]}
    with streamtap.Ledger(tmp_path / "runs") as ledger:
        for group in rewards:
            for reward in rewards[group]:
                with ledger.episode(group=group) as episode:
                    made = replace(
                        record([1], [2], request={"top_p": 0.5}), logprobs_mode="processed"
                    )
                    ledger.write(replace(made, supply="supplied", response_id=episode.id))
                    episode.reward(reward)
    page = show(tmp_path / "runs")
    dots = [dot.get_attribute("aria-label") for dot in page.locator(".dot").all()]
    assert dots == ["step2: 0.3333 over 3 episodes", "step10: 1 over 2 episodes"]
    assert [row.split("\t") for row in page.locator(".groups tr").all_inner_texts()[1:]] == [
        ["step2/a", "2 finished", "0.5", "0 to 1"],
        ["step2/b", "1 finished", "0", ""],
        ["step10/a", "2 finished", "1", "all equal"],
    ]
    assert "filtered_sampling (5)" in page.inner_text("#warnings")
    assert page.inner_text(".chart:has-text('Supply') li") == "supplied\n5"
    assert "finished" in page.inner_text(".heading") and "step2/a" in page.inner_text(".heading")


def test_a_dash_writes_the_page_to_standard_output(ledger):
    done = run("show", ledger, "--html", "-")
    assert done.stdout.startswith("<!doctype html>") and not (done.stderr or Path("-").exists())
