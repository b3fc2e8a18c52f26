"""The splice on real chat templates. STREAMTAP_ALL_TEMPLATES=1 takes every one that `trl` has."""

import os
from contextlib import suppress

import pytest

import streamtap

from .templates import ALL, FAMILIES, Turn, Unrenderable, compiled, converse, template


@pytest.fixture(scope="module")
def ledger(tmp_path_factory):
    with streamtap.Ledger(tmp_path_factory.mktemp("templates") / "runs", strict=True) as ledger:
        yield ledger


@pytest.mark.parametrize("name", FAMILIES)
def test_text_turns_are_continued_whether_they_end_or_are_cut(ledger, name):
    turns = [Turn(reasons=True, drops_reasoning=True), Turn(cut=True, ending=""), Turn()]
    assert converse(ledger, template(name), turns, system=False) == ["supplied"] * 3


@pytest.mark.parametrize("name", ALL if os.environ.get("STREAMTAP_ALL_TEMPLATES") else FAMILIES)
def test_no_prompt_is_wrong(ledger, name, record_property):
    for turns in [
        [Turn(calls=1, then=[]), Turn(calls=2, reasons=True), Turn(cut=True)],
        [Turn(), Turn(then=["user", "system"])],
        [Turn(), Turn(stop="<|wrong|>")],
    ]:
        with suppress(Unrenderable):
            record_property("outcomes", converse(ledger, template(name), turns))


CHATML = "{% for m in MESSAGES %}<|im_start|>{{ m.role }}\n{{ TEXT }}<|im_end|>\n{% endfor %}"


def chatml(messages="messages", text="m.content"):
    return compiled(CHATML.replace("MESSAGES", messages).replace("TEXT", text))


def test_a_template_that_moves_the_system_prompt_to_the_last_message_is_refused(ledger):
    moving = chatml("messages[1:]", "(messages[0].content if loop.last else '') ~ m.content")
    assert converse(ledger, moving, [Turn()]) == ["no_seam"]
    assert converse(ledger, moving, [Turn(cut=True)]) == ["no_seam"]


def test_a_new_message_that_the_template_lifts_to_the_top_is_not_lost(ledger):
    system = "messages|selectattr('role', 'eq', 'system')|list"
    sorting = f"{system} + {system.replace('select', 'reject')}"
    assert converse(ledger, chatml(sorting), [Turn(then=["user", "system"])]) == ["no_seam"]


def test_a_template_that_prints_no_new_text_is_refused(ledger):
    deaf = chatml(text="m.content if m.role == 'assistant' else ''")
    assert converse(ledger, deaf, [Turn()]) == ["no_seam"]


def test_a_closer_that_ends_only_the_users_message_is_not_taken_for_the_models(ledger):
    source = "{% for m in messages %}{{ m.content }}{{ '</s>' * (m.role == 'user') }}:{% endfor %}"
    assert converse(ledger, compiled(source), [Turn()]) == ["closer_missing"]


def test_a_closer_that_comes_twice_is_refused(ledger):
    assert converse(ledger, chatml(text="m.content ~ '<|im_end|>'"), [Turn()]) == [
        "closer_repeated"
    ]
