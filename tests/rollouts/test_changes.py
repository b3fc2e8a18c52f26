"""A prefix hides no change, and holds nothing that the client never saw or does not want."""

import hashlib

import pytest

from streamtap._rollouts.keys import content_keys, kin_keys
from streamtap._rollouts.prefix import PrefixSearch, needed_keys, offered_keys

from .agent import result, said, system, user
from .scenes import (
    HI,
    MORE,
    SERVED,
    UPSTREAM,
    again,
    calling,
    chat,
    encode,
    generate,
    picture,
    request,
    served,
    stored,
    with_choice,
    with_fewer_digests,
)

NEXT = [HI, said("A"), MORE]
CODE = "if x:\n    a()\n    b()\n"
TWO_CALLS = said(None, tool_calls=[calling(n, "{}", n)["tool_calls"][0] for n in "ab"])
TOOL = {"type": "function", "function": {"name": "ls", "parameters": {}}}
old_and_new = pytest.mark.parametrize("release", [lambda record: record, with_fewer_digests])


def find_prefix(asked, records):
    return PrefixSearch(asked).match(records).prefix


def why_not(asked, *records):
    prefix = find_prefix(request(*asked) if isinstance(asked, list) else asked, records)
    assert bool(prefix) == (prefix.reason is None)
    return prefix.reason


def shell(command, **fields):
    return {"type": "shell_call", "action": {"commands": [command], **fields}, "call_id": "c"}


def texts(*parts):
    return [{"type": "text", "text": part} for part in parts]


def test_it_is_the_parents_very_ids_and_what_is_left_to_render():
    parent = chat([HI], "B", "A")
    found = PrefixSearch(request(*NEXT, picture("QQ=="))).match([parent])
    prefix, choice = found.prefix, parent.choices[1]
    assert prefix.token_ids == [*parent.prompt_token_ids, *choice.token_ids]
    assert (prefix.parent, prefix.parent_choice) == (parent.id, 1)
    assert (prefix.prompt_length, prefix.new_items) == (
        len(parent.prompt_token_ids),
        [MORE, picture("QQ==")],
    )
    assert (found.sampled.choice, found.call_ids_changed) == (choice, False)


@old_and_new
@pytest.mark.parametrize(
    ("reply", "echo", "reason"),
    [
        (said(CODE), said(CODE.strip()), None),
        (said(f"\n\n{CODE}"), said(CODE), None),
        (said("A", reasoning="hm"), said("A"), None),
        (said("A", reasoning="hm\n"), said("<think>hm</think>A"), None),
        (said("A"), said(texts("A"), annotations=[], audio=None, id="m1"), None),
        (calling("ls", '{"b":1.0, "a":2}'), calling("ls", ' {"a": 2, "b": 1}', "new", " "), None),
        (said(CODE), said(CODE.replace("    b", "b")), "reply_changed"),
        (said("A"), said("A\n\n"), "reply_changed"),
        (said("A"), said("A", name="critic"), "reply_changed"),
        (said("A"), said([*texts("A"), *picture("QQ==")["content"]]), "reply_changed"),
        (said("A"), said("x</think>A", reasoning="hm"), "reasoning_changed"),
        (said("A", reasoning="hm"), said("x</think>A", reasoning="hm"), "reply_changed"),
        (said("A", reasoning="hm"), said("A", reasoning="no"), "reasoning_changed"),
        (calling("sh", "    ls"), calling("sh", "ls"), "reply_changed"),
        (said("A"), said("B"), "parent_not_found"),
    ],
)
def test_what_a_client_may_do_to_the_reply(release, reply, echo, reason):
    assert why_not([HI, echo, MORE], release(chat([HI], reply))) == reason


@old_and_new
@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ([said("x", reasoning="hm")], [said("x")], None),
        ([said("x", reasoning="hm")], [said("x", reasoning="hm")], None),
        ([calling("ls", "{}"), result()], [calling("ls", "", "new"), result(id="new")], None),
        ([said("x", reasoning="hm")], [said("x", reasoning="[removed]")], "reasoning_changed"),
        ([said("x")], [said("x", reasoning="added")], "reasoning_changed"),
        ([said(CODE)], [said(CODE.replace("    b", "b"))], "history_edited"),
        ([shell("rm -r build")], [shell("ls")], "history_edited"),
        ([picture("QQ==")], [picture("Qg==")], "history_edited"),
    ],
)
def test_what_it_may_do_to_earlier_turns(release, before, after, reason):
    parent = release(chat([HI, *before, MORE], "A", prompt=[1]))
    assert why_not([HI, *after, MORE, said("A"), MORE], parent) == reason


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            [TWO_CALLS, result("1", "a"), result("2", "b")],
            [TWO_CALLS, result("1", "b"), result("2", "a")],
        ),
        ([calling("ls", "{}"), result()], [calling("ls", "{}"), result(id="other")]),
        ([calling("ls", "{}"), result()], [calling("ls", "{}"), result() | {"name": "rm"}]),
        ([said("xy")], [said("x"), said("y")]),
        ([user(texts("x", "y"))], [user("xy")]),
        ([user([*texts("x"), *picture("QQ==")["content"]])], [user("x"), picture("QQ==")]),
        ([user("x")], [user("x") | {"language": "fr"}]),
        ([shell("ls")], [{"type": "reasoning"}]),
        (
            [user([{"type": "note", "id": "a", "n": 1}])],
            [user([{"type": "note", "id": "b", "n": 1}])],
        ),
        ([{"type": "item_reference", "id": "a"}], [{"type": "item_reference", "id": "b"}]),
        ([{"type": "new_kind", "id": "a"}], [{"type": "new_kind", "id": "b"}]),
        (
            [said([{"type": "server_tool_use", "input": 1}])],
            [said([{"type": "server_tool_use", "input": 2}])],
        ),
    ],
)
def test_any_other_difference_counts(before, after):
    parent = chat([HI, *before, MORE], "A", prompt=[1])
    assert why_not([HI, *before, MORE, said("A"), MORE], parent) is None
    assert why_not([HI, *after, MORE, said("A"), MORE], parent) == "history_edited"


@pytest.mark.parametrize("turns", [3, 20])
def test_reasoning_may_be_dropped_from_some_turns_but_not_moved(turns):
    def history(thoughts):
        return [HI, *(m for thought in thoughts for m in (said("x", reasoning=thought), MORE))]

    thoughts = [f"step {n}" for n in range(turns)]
    parent = chat(history(thoughts), "A", prompt=[1])
    for now, reason in [
        (thoughts, None),
        ([*[None] * (turns - 2), *thoughts[-2:]], None),
        (["step  0", *thoughts[1:]], "reasoning_changed"),
        ([*thoughts[1:], None], "reasoning_changed"),
    ]:
        assert why_not([*history(now), said("A"), MORE], parent) == reason


@old_and_new
def test_a_reply_of_a_kind_that_we_do_not_know_must_be_echoed_as_it_came(release):
    def tokens(*ids):
        return [{"tokens": ids, "type": "raw_message_tokens"}]

    body = {
        "id": "r",
        "object": "response",
        "status": "completed",
        "output": [shell("rm -r build")],
    }
    body |= {"input_messages": tokens(1), "output_messages": tokens(2)}
    parent = release(
        stored({"input": [HI]}, body | {"usage": {"input_tokens": 1, "output_tokens": 1}})
    )
    output = {"type": "shell_call_output", "call_id": "c", "output": "ok"}
    assert why_not({"input": [HI, shell("rm -r build", timeout=None), output]}, parent) is None
    assert why_not({"input": [HI, shell("ls"), output]}, parent) == "reply_changed"


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ({}, {"model": "other"}, "model_changed"),
        ({}, {"thinking": {"type": "enabled"}}, "template_changed"),
        ({}, {"output_config": {"effort": "low"}}, "template_changed"),
        ({}, {"enable_thinking": False}, "template_changed"),
        ({"tools": [TOOL]}, {"tools": [TOOL], "tool_choice": "none"}, "template_changed"),
        ({"tools": [TOOL]}, {"tools": [TOOL | {"strict": True}]}, "tools_changed"),
        ({"tools": [TOOL]}, {"tools": [TOOL | {"cache_control": {"type": "x"}}]}, None),
        ({"temperature": 1}, {"temperature": 0, "tool_choice": "none"}, None),
        ({}, {"conversation": "c"}, "server_holds_history"),
        ({"conversation": "c"}, {}, "server_holds_history"),
    ],
)
def test_the_rest_of_the_request(before, after, reason):
    assert why_not(request(*NEXT) | after, chat(request(HI) | before, "A")) == reason


@pytest.mark.parametrize(
    "sealed",
    [
        lambda data: said([{"type": "redacted_thinking", "data": data}, *texts("A")]),
        lambda data: {"type": "reasoning", "encrypted_content": data},
    ],
)
def test_reasoning_that_only_the_server_can_read_may_be_dropped_but_not_replaced(sealed):
    def turn(data):
        items = [sealed(data)] if data else []
        return items if items and "role" in items[0] else [*items, said("A")]

    parent = chat(
        [HI, *turn("one"), MORE], said("A", thinking_blocks=[{"data": "two"}]), prompt=[1]
    )
    for first, second, reason in [
        ("one", "two", None),
        (None, None, None),
        ("new", "two", "reasoning_changed"),
        ("one", "new", "reasoning_changed"),
    ]:
        assert why_not([HI, *turn(first), MORE, *turn(second), MORE], parent) == reason


def test_a_system_message_keeps_its_role():
    parent, developer = chat([system("x"), HI], "A"), {"role": "developer", "content": "x"}
    assert why_not([developer, *NEXT], parent) == "system_prompt_changed"
    parent = chat([developer, HI], "A")
    assert why_not({"input": [MORE], "previous_response_id": parent.response_id}, parent) is None


@pytest.mark.parametrize("rest", [[], ["Be brief."]])
def test_a_billing_block_is_passed_over_only_for_an_engine_that_strips_it(rest):
    def asked(messages, stamp, *more):
        return request(
            *messages, system=texts(f"x-anthropic-billing-header: {stamp}", *rest, *more)
        )

    def stripping(body):
        return PrefixSearch(body, engine_strips_billing=True).match([parent]).prefix.reason

    parent = chat(asked([HI], 1), "A")
    assert (
        why_not(asked(NEXT, 2), parent)
        == stripping(asked(NEXT, 2, "New"))
        == "system_prompt_changed"
    )
    assert stripping(asked(NEXT, 2)) is stripping(request(*NEXT, system=texts(*rest))) is None


@pytest.mark.parametrize("ending", [{"stop_string": "\n"}, {"finish_reason": "word"}])
def test_a_reply_that_ended_on_a_stop_string_gives_none(ending):
    assert why_not(NEXT, with_choice(chat([HI], "A"), **ending)) == "stop_string"
    source = with_choice(chat([HI], "A", labels=UPSTREAM), **ending)
    assert why_not(NEXT, served([HI], "A"), source) == "stop_string"


def test_a_record_that_cannot_rule_out_a_stop_string_gives_none():
    parent, stopping = chat([HI], "A"), request(*NEXT, stop=["\n"])
    assert why_not(stopping, parent) is None
    for untold in (with_fewer_digests(parent), chat([HI], "A", engine="dynamo")):
        assert (why_not(stopping, untold), why_not(NEXT, untold)) == ("stop_string", None)


@pytest.mark.parametrize(
    ("flags", "finish", "reason"),
    [
        ({"continue_final_message": True}, "stop", "parent_closed"),
        ({"add_generation_prompt": False}, "stop", "parent_closed"),
        ({}, "stop", "parent_closed"),
        ({"add_generation_prompt": True}, "stop", None),
        ({"continue_final_message": False}, "stop", None),
        ({"continue_final_message": True}, "length", None),
        ({}, "abort", None),
    ],
)
def test_a_message_that_is_continued_gets_no_closer(flags, finish, reason):
    assert why_not(request(HI, said("A"), **flags), chat([HI], "A", finish=finish)) == reason


@old_and_new
def test_a_prefill_is_a_part_of_the_reply(release):
    parent = release(chat([HI, said("if x:\n")], "    a()", prompt=[1]))
    assert why_not([HI, said("if x:\n    a()"), MORE], parent) is None
    assert why_not([HI, said("if x:\na()"), MORE], parent) == "reply_changed"
    assert find_prefix(request(*NEXT, said("So")), [chat([HI], "A")]).new_items == [
        MORE,
        said("So"),
    ]


def test_of_replies_that_differ_only_in_whitespace_the_echo_names_one():
    replies = chat([HI], "a b"), chat([HI], "a  b"), chat([HI], "a  b")
    assert find_prefix(request(HI, said("a  b"), MORE), replies).parent == replies[1].id


def test_a_renamed_call_id_is_pointed_out():
    def renamed(first, second):
        turns = [HI, calling("a", "{}", first), result(id=first), calling("b", "{}", second)]
        return PrefixSearch(request(*turns, result(id=second))).match([parent]).call_ids_changed

    parent = chat([HI, calling("a", "{}", "1"), result(id="1")], calling("b", "{}", "2"))
    assert [renamed("1", "2"), renamed("1", "x"), renamed("x", "2")] == [False, True, True]


def test_the_other_reasons():
    circular = request()
    circular["messages"].append({"type": "x", "self": circular})
    assert why_not({"prompt": "Hi"}) == why_not(circular) == "no_conversation"
    assert why_not({"input": "Hi", "previous_response_id": "gone"}) == "parent_not_found"
    unseen = chat([HI], "A", conversation=None)
    assert why_not(NEXT, unseen) == "parent_request_missing"
    assert (
        why_not({"input": "x", "previous_response_id": unseen.response_id}, unseen)
        == "parent_request_missing"
    )
    assert why_not([MORE, said(""), MORE], chat([HI], "")) == "parent_not_found"
    assert why_not(NEXT, chat([HI], "A", status="truncated")) == "parent_not_found"


class TestKeys:
    def fetch(self, keys, records):
        """As an index does: the records that offer a key, and all that those need."""
        found, keys = [], set(keys)
        while more := [r for r in records if r not in found and keys & set(offered_keys(r))]:
            found += more
            keys.update(key for record in more for key in needed_keys(record))
        return found

    def test_an_index_finds_a_parent_through_its_tiers_and_nothing_else(self):
        inner = served([HI], "A")
        own = [again(inner), inner, generate("Hi", "A")]
        others = [chat([HI], "B"), chat([MORE], "C", labels=SERVED | {"exchange": "2"})]
        for asked in (request(*NEXT), {"input": "x", "previous_response_id": inner.response_id}):
            found = self.fetch((search := PrefixSearch(asked)).keys, own + others)
            assert found == own and search.match(found).prefix.token_ids == encode("HiA")
        assert needed_keys(others[0]) == () and PrefixSearch(request(HI)).keys == ()

    def test_the_hint_finds_a_reply_to_other_messages(self):
        search, parent = PrefixSearch(request(picture("QQ=="), *NEXT[1:])), chat([HI], "A")
        assert not self.fetch(search.keys, [parent]) and self.fetch([search.echo_key], [parent])

    def test_unlabelled_calls_that_bear_on_each_other_share_a_key(self):
        call = calling("ls", "{}")
        for parent, child in [
            (chat([HI], "A"), chat(NEXT, "B")),
            (chat([HI], "A"), chat([*NEXT, said("lost"), MORE], "B")),
            (chat([HI], "x" * 20), chat([MORE, said("x" * 20), MORE], "B")),
            (chat(NEXT, call), chat([*NEXT, call, result(), said("OK"), MORE], "B")),
            tuple(served({"input": text, "conversation": "c"}, "A") for text in "xy"),
        ]:
            assert content_keys(parent)[0] & content_keys(child)[1]
        assert (
            not content_keys(chat([HI], "A"))[0] & content_keys(chat([MORE, said("A"), HI], "B"))[1]
        )
        front, source = served([HI], "A"), generate("Hi", "A")
        assert set(kin_keys(front)) & set(kin_keys(source))
        assert set(kin_keys(front)) & set(kin_keys(again(front)))
        assert not set(kin_keys(again(front))) & set(kin_keys(source))


LS = {"name": "ls", "parameters": {"properties": {"path": {"default": "."}}}}
WITH_DEFAULT = {"tools": [{"type": "function", "function": LS}]}


def after_ls(arguments, id="call_1"):
    return request(HI, calling("ls", arguments, id), result(id=id), **WITH_DEFAULT)


@pytest.mark.parametrize("id", ["call_1", "renamed"])
@pytest.mark.parametrize(
    ("echoed", "is_found"), [('{"path": "."}', True), ('{"path": "/"}', False)]
)
def test_only_a_schemas_own_default_may_be_added_to_an_echo(echoed, is_found, id):
    parent = chat(request(HI, **WITH_DEFAULT), calling("ls", "{}"))
    search = PrefixSearch(after_ls(echoed, id))
    assert search.wider_key in offered_keys(parent)
    assert search.match([parent]).prefix.parent == (parent.id if is_found else None)


def test_its_call_id_tells_which_of_two_such_replies_is_echoed():
    asked = request(HI, **WITH_DEFAULT)
    replies = [chat(asked, calling("ls", text, id)) for text, id in [("{}", "a"), ("{ }", "b")]]
    assert find_prefix(after_ls('{"path": "."}', "b"), replies).parent == replies[1].id
    assert why_not(after_ls('{"path": "."}', "c"), *replies) == "parent_ambiguous"


def test_a_key_that_an_index_holds_never_changes():
    digest = hashlib.sha256(b"id \xed\xa0\xbe").hexdigest()[:32]
    assert f"r{digest}" in offered_keys(chat([HI], "A", id="id \ud83e"))
