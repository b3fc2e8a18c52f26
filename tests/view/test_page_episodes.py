"""The report's conversations, rewards and search, in headless Chromium."""

import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer, models

import streamtap
from tests.cli import run
from tests.ledger.stores import write
from tests.records import record
from tests.rollouts.agent import user

from .conftest import HOSTILE
from .runs import assert_in_order, call, in_order, kept, use_tool


def listed(page):
    return [name.removeprefix("rollout ") for name in page.locator(".rollout h3").all_inner_texts()]


def points(page):
    return [dot.get_attribute("aria-label") for dot in page.locator(".dot").all()]


def add(ledger, id, reward=None, *, tokens=1, rewards=None, **options):
    """An episode whose call, as through the gateway, has only the label `rollout`."""
    episode = ledger.episode(rollout=id, **options)
    if tokens:
        ledger.write(replace(record([1], range(tokens), rollout=id), response_id=id))
    for name, value in (rewards or {}).items():
        episode.reward(value, name=name)
    if reward is not None:
        episode.reward(reward)
    episode.finish()


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    """12 steps of 24 episodes, with more tokens than fit. Each step's worst is its 7th."""
    path = tmp_path_factory.mktemp("steps") / "runs"
    with streamtap.Ledger(path, commit_timeout=0) as ledger:
        for step in range(1, 13):
            for n in range(24):
                reward = 100 + step / 12 + ((n - 7) % 24 - 11.5) / 1000
                options = {
                    "group": f"long-task-name-{step}-{n // 8}",
                    "labels": {"step": str(step)},
                }
                add(ledger, f"{step}-{n}", reward, tokens=700, **options)
    return path


def test_an_episode_reads_in_order_with_its_sub_agent_and_what_is_trained_on(show, episode):
    page = show(episode)
    assert_in_order(page.inner_text(".rows"), in_order())
    turns = page.locator(".line").all_inner_texts()
    assert "turn 10.1\nsub-agent scout" in turns[10] and "turn 11" in turns[12]
    (untrained,) = (turn for turn in turns if "not trained" in turn)
    assert "turn 20" in untrained and "truncated" in untrained
    assert page.locator(".trained").count() == 32
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_a_turns_line_opens_its_tokens(show, episode):
    turn = show(episode).locator(".call").first
    assert turn.locator(".token").count() == 0
    turn.locator(".line").click()
    assert "<tool_call>read" in turn.locator(".strip").inner_text()


def test_search_finds_a_tool_by_its_name_and_a_result_by_its_words(show, episode):
    page = show(episode)
    for query, turns in [("reader", ["5", "6"]), ("errand's", ["10.2"]), ('"result 2."', ["3"])]:
        page.fill("#search", query)
        assert [line.split()[2] for line in page.locator(".line").all_inner_texts()] == turns
    assert page.locator("mark").all_inner_texts() == ["Result 2."]
    page.locator(".elided button").first.click()
    assert page.locator(".call").count() == 33


def test_a_dot_or_a_group_lists_its_episodes_by_reward(show, steps):
    page = show(steps, "--step", 1, "--step", 2)
    page.locator(".dot").first.click()
    worst_first = [f"1-{(n + 7) % 24}" for n in range(24)]
    assert listed(page) == worst_first
    page.select_option("#order", label="Highest reward first")
    page.reload()
    assert listed(page) == worst_first[::-1]
    page.click(".groups >> text=long-task-name-1-1")
    assert listed(page) == [f"1-{n}" for n in range(8, 16)]
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.locator(".groups button").first.bounding_box()["height"] < 25
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_each_step_has_its_point_and_the_tokens_of_its_worst_and_best(show, steps):
    page = show(steps)
    assert "and has the tokens of" in page.inner_text("#notices")
    for id in ("12-7", "12-6", "1-7", "1-6"):
        page.fill("#search", f"rollout={id}")
        assert page.locator(".token").count() > 500
    heights = [dot.bounding_box()["y"] for dot in page.locator(".dot").all()]
    assert len(heights) == 12 and heights[0] - heights[-1] > 140
    page.locator(".dot").first.focus()
    page.keyboard.press("End")
    page.keyboard.press("ArrowLeft")
    assert page.inner_text(".readout") == "11: 100.9167 over 24 episodes"
    page.keyboard.press("Enter")
    assert listed(page)[0] == "11-7"
    page.fill("#search", "step=1")
    assert {id.partition("-")[0] for id in listed(page)} == {"1"}


@pytest.mark.parametrize("flags", [["--step", "2"], ["--label", "step=2"]])
def test_a_flag_selects_a_step(tmp_path, flags):
    with streamtap.Ledger(tmp_path / "runs") as ledger:
        for id, step, tokens in [("a", "2", 1), ("b", "2", 0), ("c", "20", 1), ("d", "3", 0)]:
            add(ledger, id, 1, tokens=tokens, labels={"step": step})
    lines = run("show", tmp_path / "runs", *flags).stdout.splitlines()
    assert sorted(line.split()[1] for line in lines if line.startswith("rollout")) == ["a", "b"]


def test_named_rewards_and_evaluations_have_curves_of_their_own(show, tmp_path):
    with streamtap.Ledger(tmp_path / "runs") as ledger:
        for step in (1, 2):
            labels = {"step": str(step)}
            add(
                ledger,
                f"t{step}",
                rewards={"tests": step, "style": -step},
                labels=labels,
                group="g",
            )
        add(ledger, "e2", rewards={"tests": 9}, labels=labels, train=False)
    page = show(tmp_path / "runs")
    titles = ["style by step", "tests by step", "tests in evaluations"]
    assert page.locator(".curve h3").all_inner_texts() == titles
    means = [point.split(" over")[0] for point in points(page)]
    assert means == ["1: -1", "2: -2", "1: 1", "2: 2", "2: 9"]
    assert "tests 1.5" in page.inner_text(".groups")
    page.locator(".dot").last.click()
    assert listed(page) == ["e2"] and "not trained: evaluation" in page.inner_text(".line")
    page.locator(".dot").nth(3).click()
    assert listed(page) == ["t2"]


def test_an_episode_with_no_calls_is_listed_and_found_by_its_status(show, tmp_path):
    with kept(tmp_path / "runs") as ledger:
        add(ledger, "empty", 0, tokens=0)
        ledger.write(call([user("Is it finished?")]))
        ledger.episode(rollout="r").finish(failed=True)
    page = show(tmp_path / "runs")
    for query, found in [("finished", ["empty"]), ("failed", ["r"]), ('"finished?"', ["r"])]:
        page.fill("#search", query)
        assert listed(page) == found


def test_a_tool_that_breaks_stands_out_with_its_steps_and_reward(show, tmp_path):
    with kept(tmp_path / "runs") as ledger:
        for step in range(1, 5):
            episode = ledger.episode(rollout=str(step), labels={"step": str(step)})
            messages = [user(f"Task {step}")]
            answer = f"id a{step}f, ok: {'false' if step > 2 else 'true'}"
            use_tool(ledger, messages, "read", answer, rollout=str(step))
            ledger.write(call(messages, labels={"rollout": str(step)}))
            episode.reward(int(step <= 2))
            episode.finish()
    page = show(tmp_path / "runs")
    assert [row.split() for row in page.locator(".tools tr").all_inner_texts()[1:]] == [
        ["read", "4", "1", "to", "4", "0.5"],
        ["id", "a1f,", "ok:", "true", "2", "1", "to", "2", "1"],
        ["id", "a3f,", "ok:", "false", "2", "3", "to", "4", "0"],
    ]
    page.click(".example:has-text('false')")
    assert listed(page) == ["3", "4"]


def test_messages_stay_text_and_no_image_is_fetched(show, tmp_path):
    picture = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/cat.png"}}
    asked = user([{"type": "text", "text": HOSTILE}, picture])
    write(tmp_path / "runs", [replace(call([user("Hi")]), messages=(asked,))], keep_messages=True)
    page = show(tmp_path / "runs")
    assert page.inner_text(".message pre") == HOSTILE[:47] + "\\x1b[2J\\x9b\\u202e[bold]\n[image]"
    assert page.locator("img").count() == 0


def test_the_page_holds_each_message_once_and_cuts_the_longest_to_fit(show, tmp_path):
    messages = [user("Task")]
    with kept(tmp_path / "runs") as ledger:
        for turn in range(10):
            use_tool(ledger, messages, "read", f"Result {turn}.")
        huge = user("Start " + "x" * 6_000_000 + " end")
        ledger.write(replace(call([user("Hi")], labels={"rollout": "big"}), messages=(huge,)))
    page = show(tmp_path / "runs")
    written = (tmp_path / "page.html").read_text()
    assert written.count("Result 0.") == 1 and len(written) < 3_500_000
    shown = page.locator(".message pre").last.inner_text()
    assert shown.startswith("Start") and shown.endswith("end")


def test_with_no_messages_it_spells_the_prompt_or_says_how_to(show, tmp_path):
    Tokenizer(models.WordLevel({"?": 0, "task": 1}, "?")).save(str(tmp_path / "tokenizer.json"))
    write(tmp_path / "runs", [record([1], [0])])
    assert "--keep-messages" in show(tmp_path / "runs").inner_text("#notices")
    page = show(tmp_path / "runs", "--tokenizer", tmp_path)
    assert (page.inner_text(".message pre"), page.inner_text("#notices")) == ("task", "")
