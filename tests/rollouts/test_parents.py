"""Links follow tokens and media, and neither clocks nor the first of several twins."""

import json
import tracemalloc
from pathlib import Path

import pytest
from msgspec.structs import replace

import streamtap
from streamtap.testing import StubEngine

from .agent import links, result, said, system, user
from .scenes import (
    ASIDE,
    END,
    HI,
    MORE,
    calling,
    chat,
    encode,
    finding,
    generate,
    one,
    picture,
    request,
    served,
    stored,
    trained,
    with_choice,
    with_fewer_digests,
)

ROOT, EXTENDS, UNPROVEN = ("root", None, None), ("extends", 0, None), ("unproven", 0, None)
AMBIGUOUS, NOT_FOUND = (("unresolved", None, f"parent_{why}") for why in ("ambiguous", "not_found"))
BARE = {"rollout": None}
NEXT = [HI, said("A"), MORE]
LONG = "A reply that is long enough to know again."
ARCHIVES = Path(__file__).with_name("archives")


def hosted(asked, *replies, **fields):
    return served(asked, *replies, labels=fields.pop("labels", None), **fields)


def plain(prompt, text, **fields):
    return generate(prompt, text, labels=fields.pop("labels", None), **fields)


@pytest.mark.parametrize("labels", [None, BARE])
@pytest.mark.parametrize(
    ("second", "link"),
    [
        (NEXT, EXTENDS),
        ([system("New"), *NEXT], ("drifted", 0, "system_prompt_changed")),
        ([HI, user("Also"), said(LONG), MORE], ("drifted", 0, "history_edited")),
    ],
)
def test_a_child_whose_clock_is_behind_still_finds_its_parent(labels, second, link):
    parent = chat([HI], second[-2], labels=labels)
    assert links(parent, chat(second, "B", labels=labels, started_at=0)) == [ROOT, link]


def test_drift_in_an_earlier_reply_is_explained_by_that_reply():
    first = chat([HI], "A", ids=encode("Ax"), choice={"stop_reason": "x"})
    kept = [*first.prompt_token_ids, *encode("Ax?")]
    third = [*NEXT, said("B"), MORE]
    found = links(first, chat(NEXT, "B", prompt=kept), chat(third, "C"))
    assert found[1:] == [EXTENDS, ("drifted", 1, "stop_string")]
    found = links(first, chat(NEXT, "B", prompt=[*kept[:-2], 1]), chat(third, "C"))
    assert found[2] == ("drifted", 1, "template_changed")


class TestTwins:
    @pytest.mark.parametrize("labels", [None, BARE])
    def test_equal_choices_each_get_their_own_continuation(self, labels):
        first = chat([HI], "A", "A", "B", labels=labels)
        later = [
            chat([HI, said(text), MORE], str(n), labels=labels) for n, text in enumerate("AAB")
        ]
        assert trained(first, *later) == ["A|0|", "A|1|", "B|2|"]
        assert trained(first, later[0]) == ["A|", "B|", "A|0|"]

    def test_equal_retries_in_one_rollout_do_too(self):
        twins = chat([HI], "A"), chat([HI], "A", logprob=-0.51)
        judge = chat(NEXT, "Ten", labels=ASIDE)
        assert trained(*twins, chat(NEXT, "B"), judge, chat(NEXT, "C")) == ["A|B|", "A|C|"]

    @pytest.mark.parametrize(
        "differs",
        [{"logprob": -0.53}, {"logprob": None}, {"version": "2"}, {"model": "other"}],
    )
    def test_twins_that_would_train_differently_are_ambiguous(self, differs):
        assert links(chat([HI], "A"), chat([HI], "A", **differs), chat(NEXT, "B"))[2] == AMBIGUOUS

    @pytest.mark.parametrize("messages", [NEXT, [system("New"), *NEXT]])
    def test_with_no_label_they_may_be_of_different_episodes(self, messages):
        twins = [chat([HI], "A", labels=BARE) for _ in range(2)]
        assert links(*twins, chat(messages, "B", labels=BARE))[2] == AMBIGUOUS

    def test_tokens_alone_do_not_tell_them_apart(self):
        twins = [plain("Q", "A", labels=BARE) for _ in range(2)]
        assert links(*twins, plain("QAR", "B", labels=BARE))[2] == AMBIGUOUS
        twins, later = [plain("Q", "A") for _ in range(2)], [plain("QAR", t) for t in "BC"]
        assert trained(*twins, *later) == ["AB", "AC"]

    def test_an_aside_is_no_rival(self):
        for labels in ({}, BARE):
            twins = chat([HI], "A", labels=labels | ASIDE), chat([HI], "A", labels=labels)
            assert links(*twins, chat(NEXT, "B", labels=labels))[2] == ("extends", 1, None)
            assert links(
                twins[0], hosted([HI], "A", labels=labels), chat(NEXT, "B", labels=labels)
            )[2] == ("unproven", 1, None)
        twins = plain("Q", "A", labels=ASIDE), plain("Q", "A")
        assert links(*twins, plain("QAR", "B"))[2] == ("extends", 1, None)

    def test_call_ids_and_response_ids_tell_them_apart(self):
        calls = [calling("ls", "{}", id) for id in "xy"]
        twins = [chat([HI], call, labels=BARE, id=id) for call, id in zip(calls, "xy", strict=True)]
        later = chat([HI, calls[1], result(id="y")], "B", labels=BARE)
        assert links(*twins, later)[2] == ("extends", 1, None)
        stateful = {"input": "ok", "previous_response_id": "y", "model": "m"}
        later = chat(stateful, "B", prompt=list(later.prompt_token_ids), labels=BARE)
        assert links(*twins, later)[2] == ("extends", 1, None)

    def test_a_call_id_outweighs_a_siblings_tokens(self):
        own = chat([HI], call := calling("ls", "{}", "own"), ids=[5])
        found = links(own, chat([HI], calling("ls", "{}")), chat([HI, call, result(id="own")], "B"))
        assert found[2][:2] == ("drifted", 0)

    def test_a_reply_in_other_pieces_does_not_give_its_child_to_a_sibling(self):
        def episodes(labels):
            first = chat([HI], "A", labels=labels), chat([HI], "A", ids=[5], labels=labels)
            return *first, chat(NEXT, "B", labels=labels)

        assert links(*episodes(BARE))[2] == AMBIGUOUS and links(*episodes(None))[2] == EXTENDS
        supplied = [*StubEngine.render(request(HI)), 5, 6]
        assert links(*episodes(BARE), chat(NEXT, "C", prompt=supplied, labels=BARE))[2:] == [
            EXTENDS,
            ("extends", 1, None),
        ]

    def test_replies_with_no_ids_are_the_same_only_as_written(self):
        later = hosted(NEXT, "B")
        assert links(hosted([HI], "A"), hosted([HI], "A"), later)[2] == UNPROVEN
        for other in (hosted([HI], " A"), hosted([HI], said("A", reasoning="hm")), chat([HI], "A")):
            assert links(hosted([HI], "A"), other, later)[2] == AMBIGUOUS
        setups = hosted([system("a"), HI], "A"), hosted([system("b"), HI], "A")
        assert links(*setups, later)[2] == AMBIGUOUS
        assert links(*setups, hosted([system("b"), *NEXT], "B"))[2] == ("unproven", 1, None)

    def test_replies_in_other_tokens_are_not_twins(self):
        later = chat(NEXT, "B", prompt=[9])
        for differs in ({"ids": [5, 6]}, {"prompt": [1]}):
            assert links(chat([HI], "A"), chat([HI], "A", **differs), later)[2] == AMBIGUOUS

    def test_each_pair_of_twins_is_dealt_out_by_itself(self):
        twins = [chat([HI], text) for text in "AABB"]
        later = [chat([HI, said(text), MORE], "C") for text in "ABAB"]
        assert [link[1] for link in links(*twins, *later)[4:]] == [0, 2, 1, 3]

    def test_a_doubt_about_one_pair_does_not_pass_to_another(self):
        firsts = [chat([HI], "A", labels=BARE, ids=ids) for ids in (None, [5])]
        other = [chat(asked, "B", labels=BARE) for asked in ([MORE], [MORE, said("B"), HI])]
        found = links(*firsts, chat(NEXT, "C", labels=BARE), *other)
        assert (found[2], found[4]) == (AMBIGUOUS, ("extends", 3, None))

    def test_what_one_request_rules_out_is_not_ruled_out_for_another(self):
        twins = [chat([HI], "A", prompt=[1], ids=[2]) for _ in range(2)]
        lost = chat({"input": "x", "previous_response_id": "gone"}, "B", prompt=[1, 2])
        deep = chat([HI, said("x"), MORE, said("y"), MORE], "B", prompt=[1, 2])
        direct = chat({"input": "x"}, "B", prompt=[1, 2])
        assert links(*twins, lost, deep, direct)[2:] == [NOT_FOUND, NOT_FOUND, EXTENDS]

    def test_replies_of_one_length_are_told_apart_by_all_their_tokens(self):
        firsts = [plain(question, "A") for question in "PQR"]
        assert links(*firsts, plain("QAS", "B"), plain("SAS", "B"))[3:] == [
            ("extends", 1, None),
            ROOT,
        ]
        assert links(firsts[0], plain("QAS", "B"))[1] == ROOT


class TestMedia:
    OPENING = f"<|user|>###{END}<|assistant|>"

    def turns(self, first, second, *more):
        later = [picture(second), said("A"), *more, MORE]
        return (
            chat([picture(first)], "A", prompt=encode(self.OPENING)),
            chat(later, "B", prompt=encode(f"{self.OPENING}A{END}...")),
        )

    def test_equal_placeholder_ids_do_not_make_equal_images(self):
        same = one(*self.turns("QQ==", "QQ==", picture("Qg==")))
        (sample,) = same.samples(include_media=True)
        assert same._media(sample) == list(same.records[1].conversation.media)
        assert len(set(same._media(sample))) == 2
        assert links(*self.turns("QQ==", "Qg=="))[1] == ("drifted", 0, "media_changed")

    def test_an_image_of_another_size_is_named_as_the_cause(self):
        later = chat([picture("Qg=="), said("A"), MORE], "B", prompt=[1])
        assert links(self.turns("QQ==", "QQ==")[0], later)[1] == ("drifted", 0, "media_changed")

    def test_images_tell_twins_apart(self):
        pairs = [self.turns(data, data) for data in ("QQ==", "Qg==")]
        assert [link[1] for link in links(*pairs[0], *pairs[1])] == [None, 0, None, 2]

    def test_beside_a_prompt_of_ids(self):
        def shown(prompt, *images):
            return plain(prompt, "A", asked={"image_data": list(images)})

        first = shown("#", "x"), shown("#", "y")
        assert links(*first, shown("#A#", "y", "z"))[2] == ("extends", 1, None)
        assert links(first[0], shown("#A"))[1] == ("drifted", 0, "media_changed")
        assert links(shown("Q"), shown("QA#", "x"))[1] == EXTENDS

    def test_each_prompt_of_a_batch_has_its_own(self):
        asked = {"input_ids": [[1], [1]], "image_data": ["x", "y"]}
        rollout = one(record := generate([1], "A", "B", labels=None, asked=asked, findings=()))
        assert [rollout._media(s) for s in rollout.samples(include_media=True)] == [
            [d] for d in record.conversation.media
        ]

    def test_a_call_whose_request_was_not_seen_proves_nothing_of_an_image(self):
        first, second = self.turns("QQ==", "QQ==")
        assert links(replace(first, conversation=None), second)[1] == UNPROVEN
        assert links(first, replace(second, conversation=None))[1] == UNPROVEN
        text = chat([HI], "A"), chat(NEXT, "B")
        assert links(replace(text[0], conversation=None), text[1])[1] == EXTENDS
        assert links(text[0], replace(text[1], conversation=None))[1] == EXTENDS
        assert links(*(replace(record, conversation=None) for record in text))[1] == EXTENDS

    @pytest.mark.parametrize("old", [(0,), (1,), (0, 1)])
    def test_digests_of_the_first_release_show_a_changed_image_too(self, old):
        def link(*turns):
            return links(*(with_fewer_digests(r) if n in old else r for n, r in enumerate(turns)))[
                1
            ]

        cause = "history_edited" if len(old) == 2 else "media_changed"
        assert link(*self.turns("QQ==", "QQ==")) == EXTENDS
        assert link(*self.turns("QQ==", "Qg==")) == ("drifted", 0, cause)
        first = self.turns("QQ==", "QQ==")[0]
        for data, wanted in [("QQ==", EXTENDS), ("Qg==", ("drifted", 0, cause))]:
            prompt = encode(f"{self.OPENING}A{END}")
            assert link(first, chat([picture(data), said("edited")], "B", prompt=prompt)) == wanted

    def test_a_later_image_shows_in_those_digests_too(self):
        def turns(data, *more):
            return [HI, said("A"), picture(data), *more]

        first = with_fewer_digests(chat(turns("QQ=="), "B", prompt=[1], ids=[2]))
        for more in ([said("edited"), MORE], [said("edited")]):
            for data, kind in [("QQ==", "extends"), ("Qg==", "drifted")]:
                later = with_fewer_digests(chat(turns(data, *more), "C", prompt=[1, 2, 3]))
                assert links(first, later)[1][0] == kind
        assert links(first, chat([HI], "C", prompt=[1, 2]))[1] == EXTENDS  # it has no media at all
        for opening, kind in [(HI, "extends"), (MORE, "drifted")]:
            shorter = with_fewer_digests(chat([opening], "C", prompt=[1, 2]))
            assert links(first, shorter)[1][0] == kind

    def test_twins_with_different_images_are_not_dealt_out(self):
        twins = [plain("#", "A", asked={"images": list(images)}) for images in ("x", "xy")]
        assert links(*twins, plain("#A", "B", asked={"images": list("xyz")}))[2] == AMBIGUOUS

    def test_the_server_may_hold_the_earlier_ones(self):
        first = self.turns("QQ==", "QQ==")[0]
        asked = {
            "model": "m",
            "input": [picture("Qg==")],
            "previous_response_id": first.response_id,
        }
        second = chat(asked, "B", prompt=encode(f"{self.OPENING}A{END}###"))
        (sample,) = (rollout := one(first, second)).samples(include_media=True)
        assert rollout._media(sample) == [*first.conversation.media, *second.conversation.media]


class TestContinuedMessages:
    OPENING = f"<|user|>Hi{END}<|assistant|>"

    def piece(self, before, text, finish="length"):
        messages = [HI, said(before)] if before else [HI]
        ids = encode(text if finish == "length" else text + END)
        return chat(messages, text, prompt=encode(self.OPENING + before), ids=ids, finish=finish)

    def test_each_piece_extends_the_one_before(self):
        pieces = self.piece("", "A"), self.piece("A", "B"), self.piece("AB", "", "stop")
        found = links(*pieces, chat([HI, said("AB"), MORE], "C"))
        assert found == [ROOT, *(("extends", n, None) for n in range(3))]

    def test_a_piece_that_adds_no_text_is_not_its_own_parent(self):
        assert links(hosted([HI], "A"), hosted([HI, said("A")], ""))[1] == UNPROVEN

    def test_a_piece_that_is_asked_for_by_ids_comes_in_between(self):
        middle = plain(f"{self.OPENING}A", "B")
        last = chat([HI, said("A")], "C", prompt=encode(f"{self.OPENING}AB"))
        assert trained(self.piece("", "A"), middle, last) == ["ABC|"]

    def test_a_prefill_that_the_client_edited_is_linked_by_its_tokens(self):
        first, second = chat([HI], "A"), chat(NEXT, "B", ids=encode("B"))
        prompt = [*second.prompt_token_ids, *encode("B!")]
        third = chat([*NEXT, said("B!")], "C", prompt=prompt)
        assert links(first, second, third)[2] == ("extends", 1, None)

    def test_a_reply_that_was_broken_off_is_a_parent_with_no_proof(self):
        cut = with_choice(chat([HI], "A", status="truncated"), verdict="partial")
        assert (
            links(cut, chat(NEXT, "B"))[1] == links(cut, chat([HI, said("A")], "B"))[1] == UNPROVEN
        )

    def test_a_stop_string_is_named_as_the_cause(self):
        first = chat([HI], "1, 2", ids=encode("1, 2, 3"), choice={"stop_reason": ", 3"})
        link = one(first, chat([HI, said("1, 2"), MORE], "B")).links[1]
        assert (link.cause, link.diverges_at) == ("stop_string", len(encode(f"{self.OPENING}1, 2")))


class TestEchoesThatClientsAlter:
    CALL = calling("ls", "{}", "call_q81")

    @pytest.mark.parametrize("path", sorted(ARCHIVES.glob("*.json")), ids=lambda path: path.stem)
    def test_as_real_clients_do(self, path):
        calls = [stored(*exchange, BARE) for exchange in json.loads(path.read_text())]
        assert links(*calls) == [ROOT, UNPROVEN]

    @pytest.mark.parametrize(
        ("reply", "echo"),
        [
            (CALL | {"content": "On it."}, [calling("ls", "{}", "renamed"), result()]),
            (CALL | {"content": "On it."}, [CALL | {"content": "Other words"}, result()]),
            (CALL | {"content": "On it."}, [said("On it."), MORE]),
            (said(None, tool_calls=CALL["tool_calls"] * 2), [calling("ls", "{}"), result()]),
            (said("Act: ls"), [said("Act: ls\nObservation: ok"), MORE]),
            (said("Act: ls"), [said("Act: ls\n\nIt gave: ok")]),
            (said("Act: ls"), [said("Act: ls"), said("ok")]),
            (CALL, [CALL, result(), said("Understood."), MORE]),
        ],
    )
    def test_the_parent_is_found(self, reply, echo):
        assert links(hosted([HI], reply), hosted([HI, *echo], "B"))[1] == UNPROVEN

    @pytest.mark.parametrize(
        "echo",
        [
            [said(""), MORE],
            [calling("rm", "{}"), result()],
            [CALL, result(), said(LONG), MORE],
            [CALL, MORE, said("OK"), MORE],
            [CALL, result(), calling("rm", "{}"), result()],
        ],
    )
    def test_a_turn_that_no_call_gave_is_not_passed_over(self, echo):
        assert links(chat([HI], self.CALL), chat([HI, *echo], "B"))[1] == NOT_FOUND

    def test_tokens_prove_the_parent_before_a_filler_and_show_the_drift_of_a_dropped_text(self):
        later = chat([HI, self.CALL, result(), said("OK"), MORE], "B")
        assert links(chat([HI], self.CALL), later)[1] == EXTENDS
        first, later = (
            chat([HI], self.CALL | {"content": "On it."}),
            chat([HI, self.CALL, result()], "B"),
        )
        assert links(first, later)[1] == ("drifted", 0, "history_edited")

    def test_a_scratchpad_continues_its_latest_reply_and_not_the_turn_before(self):
        pad = [*NEXT, said("Act: ls\nObservation: ok")]
        calls = hosted([HI], "A"), hosted(NEXT, "Act: ls"), hosted(pad, "Act: cd")
        last = hosted([*pad, said("Act: cd\nObservation: ok")], "Done")
        assert [link[1] for link in links(*calls, last)] == [None, 0, 1, 2]

    def test_a_conversation_that_the_server_keeps_goes_by_the_size_of_the_prompt(self):
        def turn(size, thread="c", **fields):
            asked = {"input": f"Q{size}", "conversation": {"id": thread}}
            return hosted(asked, "A", usage=(size, 1), **fields)

        calls = turn(1, started_at=3), turn(2, started_at=2), turn(3, started_at=1), turn(4, "d")
        assert links(*calls) == [ROOT, UNPROVEN, ("unproven", 1, None), ROOT]
        assert links(turn(0), turn(5, status="truncated"), turn(1))[1:] == [UNPROVEN] * 2

    def test_tokens_prove_it_within_one_such_conversation(self):
        def turn(prompt, thread):
            return chat({"input": "Q", "conversation": thread}, "A", prompt=prompt, ids=[9])

        calls = turn([1], "c"), turn([1], "d"), turn([1, 9, 2], "d"), turn([1, 9, 3], "e")
        assert links(*calls)[2:] == [("extends", 1, None), ROOT]

    def test_a_block_that_the_engine_strips_does_not_stop_a_link(self):
        def turn(messages, stamp):
            asked = request(*messages, system=[{"type": "text", "text": stamp}])
            return chat(asked, "A", prompt=StubEngine.render(request(*messages)))

        assert links(turn([HI], "one"), turn(NEXT, "two"))[1] == EXTENDS


class TestNoParent:
    SHOTS = (user("1+1"), said("2"))

    def test_a_reply_is_not_the_source_of_a_few_shot_example(self):
        first, other = chat([*self.SHOTS, HI], "A"), chat([*self.SHOTS, MORE], "2")
        assert links(first, other, chat([*self.SHOTS, *NEXT], "2")) == [ROOT, ROOT, EXTENDS]

    def test_calls_that_echo_each_other_do_not_make_a_circle(self):
        one_way, other = chat([HI, said("B"), MORE], "A"), chat([MORE, said("A"), HI], "B")
        assert sorted(link[0] for link in links(one_way, other)) == ["drifted", "unresolved"]

    def test_a_short_reply_is_known_again_only_within_one_agent(self):
        edited = [user("Ho"), said("A"), MORE]
        assert links(chat([system("x"), HI], "A"), chat(edited, "B"))[1] == ROOT
        assert links(chat([HI], "A", labels=BARE), chat(edited, "B", labels=BARE))[1] == ROOT
        unseen = chat([HI], "A", conversation=None)
        assert links(unseen, chat(edited, "B"))[1][:2] == ("drifted", 0)
        inserted = chat([HI, said("x"), MORE, said("A"), MORE], "B", labels=BARE)
        first = chat([HI, said("y"), MORE], "A", labels=BARE)
        assert links(first, inserted)[1][:2] == ("drifted", 0)

    @pytest.mark.parametrize(
        ("reply", "found"),
        [
            (said("x" * 19), False),
            (said("x" * 20), True),
            (calling("x" * 10, "1" * 8, text="ab"), True),
        ],
    )
    def test_a_long_one_is_known_anywhere(self, reply, found):
        calls = hosted([HI], reply, labels=BARE), hosted([MORE, reply, MORE], "B", labels=BARE)
        assert links(*calls)[1] == (UNPROVEN if found else ROOT)

    def test_a_missing_parent_is_told_from_an_example_by_the_calls_before(self):
        orphan = [user("Ho"), said("Never said"), MORE]
        for earlier, link in [
            (chat([HI], "A"), NOT_FOUND),
            (chat([system("x"), HI], "A"), ROOT),
            (plain("Q", "A"), NOT_FOUND),
            (plain("Q", "A", status="error"), ROOT),
        ]:
            assert links(earlier, chat(orphan, "B"))[1] == link
        assert links(chat([HI], "A", labels=BARE), chat(orphan, "B", labels=BARE))[1] == ROOT

    def test_a_grandparents_tokens_do_not_stand_in_for_a_missing_parent(self):
        third = chat([*NEXT, said("B"), MORE], "C", labels=BARE)
        assert links(chat([HI], "A", labels=BARE), third)[1] == NOT_FOUND
        asked = {"input": "More", "previous_response_id": "gone"}
        stateful = chat(asked, "C", prompt=list(third.prompt_token_ids))
        assert links(chat([HI], "A"), stateful)[1] == NOT_FOUND
        assert links(chat([HI], "A", response_id=None), stateful)[1] == EXTENDS

    def test_prompt_ids_that_the_count_contradicts_prove_nothing(self):
        doubt = {"findings": (finding("prompt_count_mismatch"),)}
        assert links(chat([HI], "A"), chat(NEXT, "B", **doubt))[1] == UNPROVEN
        assert links(chat([HI], "A", **doubt), chat(NEXT, "B"))[1] == UNPROVEN


def test_a_long_rollout_is_linked_with_no_copy_of_its_prompts():
    first, records, prompt = plain("Q", "A"), [], []
    for turn in range(200):
        prompt = [*prompt, *range(1, 101)]
        ids = streamtap.TokenIds(prompt)
        changed = with_choice(first, prompt_token_ids=ids)
        records.append(replace(changed, id=str(turn), response_id=str(turn), prompt_token_ids=ids))
        prompt += first.choices[0].token_ids
    tracemalloc.start()
    try:
        (sample,) = one(*records).samples()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(sample.calls) == 200 and peak < 4 * sum(len(r.prompt_token_ids) for r in records) / 3
