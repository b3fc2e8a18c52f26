import re

import pytest
from tokenizers import Tokenizer, models

import streamtap
from streamtap._view.tree import lay_out
from tests.cli import run
from tests.wire import DONE, chunk, sse

CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")
COLOUR = {"FORCE_COLOR": "1", "TERM": "xterm-256color", "NO_COLOR": ""}


def test_a_rollout_is_a_tree_with_the_kind_of_each_link(ledger):
    lines = run("show", ledger, "--rollout", "drift").stdout.splitlines()
    assert lines[0] == "rollout drift  2 calls"
    assert re.match(r"○ \w{8} +turn 1 +root +exact +6 tokens +Hello", lines[1])
    assert re.match(r"● \w{8} +turn 2 +drifted +exact .*\[retokenised\]", lines[2])


def test_a_side_branch_moves_over_and_the_longest_keeps_its_lane():
    rows = lay_out({"a": None, "b": "a", "side": "a", "c": "b"})
    assert [(call, place.lane) for call, place in rows] == [
        ("a", 0),
        ("side", 1),
        ("b", 0),
        ("c", 0),
    ]


@pytest.mark.parametrize(
    "option",
    [
        ("--verdict", "partial"),
        ("--label", "env=b"),
        ("--rollout", "gap"),
        ("--finding", "token_gap"),
        ("--left-out", "partial"),
    ],
)
def test_each_filter_finds_the_gap_between_its_neighbours(ledger, option):
    assert re.search(r'"The"\n  ⟦gap: 1 missing⟧\n.*" fox"', run("show", ledger, *option).stdout)


def test_a_call_shows_its_weight_change_and_where_it_drifted(ledger):
    first, second = streamtap.read(ledger, rollout="drift")
    shown = run("show", ledger, "--call", first.id[-8:]).stdout
    assert re.search(r'"e"\n  ⟦weights v1 → v2⟧\n.*"l"', shown)
    shown = run("show", ledger, "--cause", "retokenised").stdout
    assert second.id in shown
    assert f"retokenised at position {len(first.prompt_token_ids)}" in shown
    assert re.search(r'≠ .* 72 "H" +│', shown)


def test_a_filter_that_matches_nothing_says_so(ledger):
    done = run("show", ledger, "--rollout", "none")
    assert (done.returncode, done.stdout) == (1, "") and "no call" in done.stderr


@pytest.mark.parametrize("options", [[], ["--tokens"]])
def test_only_our_own_colours_reach_a_terminal_and_none_a_pipe(ledger, options):
    coloured = run("show", ledger, *options, COLUMNS="300", **COLOUR).stdout
    assert "\x1b[" in coloured and not CONTROL.search(re.sub(r"\x1b\[[\d;]*m", "", coloured))
    for environment in ({}, COLOUR | {"NO_COLOR": "1"}):
        plain = run("show", ledger, *options, **environment).stdout
        assert not CONTROL.search(plain) and r"\x1b[2J\x9b\u202e[bold]" in plain


def test_a_logs_calls_are_numbered_and_a_tokenizer_spells_bare_ids(tmp_path):
    Tokenizer(models.WordLevel({"?": 0, "spelt": 1}, "?")).save(str(tmp_path / "tokenizer.json"))
    log = sse(chunk(text="a")) + DONE + sse(chunk(token_ids=[1, 5], id="second")) + DONE
    shown = run("show", "-", "--call", "2", "--tokenizer", tmp_path, stdin=log).stdout
    assert re.search(r' 1 +- +"spelt"\n +1 +5 +-\n', shown)


def test_a_conversation_between_two_turns_stands_there_and_a_later_one_after():
    parents = {"a": None, "x": None, "y": None, "x2": "x", "b": "a", "z": None}
    assert [(call, place.turn, place.lane) for call, place in lay_out(parents)] == [
        ("a", "1", 0),
        ("x", "1.1", 1),
        ("x2", "1.2", 1),
        ("y", "1.1", 1),
        ("b", "2", 0),
        ("z", "1", 0),
    ]
