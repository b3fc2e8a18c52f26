"""A served reply takes an upstream call's tokens only where ids or content show that it should."""

import pytest
from msgspec.structs import replace

import streamtap
from streamtap._rollouts.admission import Admission
from streamtap.testing import StubEngine

from .agent import links, result, said, system, user
from .scenes import (
    ASIDE,
    END,
    HI,
    MORE,
    SERVED,
    UPSTREAM,
    again,
    calling,
    chat,
    codes,
    encode,
    finding,
    generate,
    one,
    picture,
    reasons,
    request,
    served,
    stored,
    trained,
    with_choice,
)

OPENING = "<|user|>Hi<|end|><|assistant|>"
LONG = "A reply that is long enough to know again."
CUT = {"status": "truncated", "findings": (finding("stream_truncated"),)}


def up(*replies, asked=None, labels=None, **options):
    return chat(asked or [HI], *replies, labels=UPSTREAM | (labels or {}), **options)


def guard(verdict="SAFE", **options):
    return up(verdict, asked=request(user("Is it safe?"), model="guard"), **options)


def source_of(*records):
    """The position among `records` of the one whose tokens the only sample ends in."""
    rollout = one(*records)
    (sample,) = rollout.samples()
    return [record.id for record in records].index(
        rollout._sampled_choice(sample.segments[-1]).record.id
    )


class TestByContent:
    def test_the_joined_record_is_the_served_reply_with_the_engines_tokens(self):
        asked = request(HI, model="policy", temperature=0.5)
        message = calling("ls", '{"a":1}', text=" Hello ") | {"reasoning": "hm"}
        source = up(
            message, asked=asked, labels={"role": "policy"}, engine="vllm", supply="supplied"
        )
        shown = calling("ls", '{"a": 1}', "new", "Hello") | {"annotations": [{"url": "u"}]}
        front = served(request(HI, model="alias", temperature=1), shown, finish="tool_calls")
        (record,) = (rollout := one(source, front)).records
        assert (record.id, record.model, record.engine) == (front.id, "policy", "vllm")
        assert (record.sampling, record.supply) == ({"temperature": 0.5}, "supplied")
        assert (record.usage, record.prompt_token_ids) == (source.usage, source.prompt_token_ids)
        assert record.labels == {"rollout": "r", "role": "policy"} | SERVED
        content = {
            n: getattr(front.choices[0], n) for n in ("text", "reasoning", "tool_calls", "extras")
        }
        assert record.choices == (
            replace(source.choices[0], **content, finish_reason="tool_calls"),
        )
        assert [(s.calls, s.model) for s in rollout.samples(include_raw_logprobs=True)] == [
            ([front.id], "policy")
        ]
        assert rollout.labels == {"rollout": "r", "role": "policy"}
        assert not rollout.left_out(include_raw_logprobs=True)
        assert (rollout._calls[0].copies, rollout._calls[0].no_upstream) == (0, False)

    @pytest.mark.parametrize("order", [1, -1])
    def test_a_guard_is_not_the_source_whether_it_came_first_or_last(self, order):
        calls = [replace(r, started_at=n * order) for n, r in enumerate([guard(), up("Hello")])]
        records = served([HI], "Hello"), *calls
        assert trained(*records) == ["Hello|"]
        assert one(*records).left_out() == [streamtap.LeftOut(calls[0].id, 0, "not_served", 5)]

    @pytest.mark.parametrize(
        ("verdict", "text"),
        [("UNSAFE", "Sorry."), ("UNSAFE", "SAFE"), ("UNSAFE", "No: UNSAFE"), (LONG, f"No. {LONG}")],
    )
    def test_a_canned_refusal_has_no_tokens(self, verdict, text):
        rollout = one(served([HI], text), guard(verdict, labels={"role": "guard"}))
        assert not rollout.samples() and codes(rollout.records[0]) == ["exchange_ambiguous"]
        assert rollout.records[0].findings[0].message.startswith("Nothing shows which upstream")
        assert rollout.labels == {"rollout": "r"} and not rollout._calls[0].no_upstream

    @pytest.mark.parametrize(
        ("raw", "reply"),
        [
            ("<think>hm</think>Hello", said("Hello", reasoning="hm")),
            ("<think>hm</think>Hello", "Hello"),
            ("<think>hm", said("", reasoning="hm")),
            ("Hello", said("Hello", reasoning="A summary by the proxy")),
            ("Hello<|im_end|>", "Hello"),
            ("Hello <b>you</b>", "Hello you"),
            ("analysishmassistantfinalHello", said("Hello", reasoning="hm")),
            ("<|channel|>analysis<|message|>hm<|channel|>final<|message|>Hello", "Hello"),
            ("[THINK]hm[/THINK]Hello <b>you</b>", said("Hello you", reasoning="hm")),
            (
                'Wait. <tool_call>{"name":"ls","arguments":{"at":["a\\nb","\\u00e9",7,1.0,true]}}',
                calling("ls", '{"at": ["a\\nb", "é", 7, 1.0, true]}', text="Wait."),
            ),
            ("<function=ls><parameter=at>a\nb</parameter>", calling("ls", '{"at": "a\\nb"}')),
            ("a b c d e f g h sh(rm build)", calling("sh", "rm build")),
            ("a b c d e f g h i ls()", calling("ls", "{}") | {"reasoning": "a b c d e f g h i"}),
            (LONG, f"{LONG}\n-- by the proxy"),
            ("x" * 20, "x" * 21),
            (calling("ls", "{}"), calling("ls", "{}", text="Running it.")),
        ],
    )
    def test_a_proxy_may_parse_the_raw_text_or_add_to_it(self, raw, reply):
        assert source_of(served([HI], reply), guard(), up(raw, ids=[7, 8])) == 2

    @pytest.mark.parametrize(
        ("raw", "reply"),
        [
            ("Hello there", "Hello"),
            ("analysishmassistantfinalxHello", said("Hello", reasoning="hm")),
            ("analysisnoassistantfinalHello", said("Hello", reasoning="hm")),
            ("Hello", "Hello there"),
            (LONG, f"Not {LONG[:-5]}"),
            ("<a>Hello<b>there", "Hello"),
            ("<a>", said("", reasoning="hm")),
            (said("Hello", reasoning="one"), said("Hello", reasoning="two")),
            (said("", reasoning="one"), said("", reasoning="two")),
            (calling("ls", '{"at": "a"}'), calling("ls", '{"at": "b"}')),
            (calling("ls", "{}", text=LONG), LONG),
            ('{"name": "ls", "arguments": {"at": "a"}}', calling("ls", '{"at": "b"}')),
            ('{"name": "ls", "arguments": {"at": 1}}', calling("ls", '{"at": [2]}')),
            ('{"name": "ls", "arguments": {"at": 1}}', calling("ls", '{"to": 1}')),
            ("a b c d e f g h i ls()", calling("ls", "{}")),
            ("ls()", calling("ls", "{}", text="Made up")),
            ("sh(ls)", calling("sh", "rm build")),
        ],
    )
    def test_other_words_are_another_reply(self, raw, reply):
        assert reasons(served([HI], reply), up(raw, ids=[7, 8])) == ["absent", "not_served"]

    def test_an_addition_counts_only_if_the_same_model_was_asked_the_same(self):
        front = served([HI], f"No. {LONG}")
        for asked in (request(HI, model="guard"), request(MORE), {"prompt": "Hi", "model": "m"}):
            assert not trained(front, up(LONG, asked=asked, prompt=[1]))

    def test_the_very_words_beat_a_reworded_reply(self):
        assert source_of(served([HI], "Hello"), up("Hello"), up("<a>Hello")) == 1

    def test_an_aside_is_never_the_source(self):
        rollout = one(served([HI], "Hello"), aside := up("Hello", labels=ASIDE))
        assert [left.reason for left in rollout.left_out()] == ["absent", "aside"]
        assert not rollout.records[0].findings and rollout._calls[0].no_upstream
        assert rollout._sampled_choice(rollout.left_out()[1]).record.id == aside.id

    def test_an_exchange_that_is_an_aside_as_a_whole_is_one_call(self):
        assert reasons(served([HI], "Ten", labels=SERVED | ASIDE), up("Ten", labels=ASIDE)) == [
            "aside"
        ]

    def test_the_served_sides_findings_give_way_to_the_sources(self):
        own = (
            finding("tokens_missing", 0),
            finding("prompt_count_mismatch"),
            finding("labels_failed"),
        )
        theirs = finding("event_repeated"), finding("spans_invalid", 0), finding("token_gap", 1)
        rollout = one(served([HI], "B", findings=own), up("A", "B", findings=theirs))
        found = [(finding.code, finding.choice) for finding in rollout.records[0].findings]
        assert found == [("labels_failed", None), ("event_repeated", None), ("token_gap", 0)]
        assert [part.choice for part in rollout.samples()[0].segments] == [0]

    def test_upstream_tapped_without_its_request_takes_the_served_settings_and_media(self):
        front = served(request(picture("QQ=="), temperature=0.5), "Hello")
        for fields, wanted in [({"conversation": None}, {"temperature": 0.5}), ({}, {})]:
            rollout = one(front, up("Hello", **fields))
            (sample,) = rollout.samples(include_media=True, include_raw_logprobs=True)
            assert (
                rollout._sampled_choice(sample.segments[0]).sampling
                == rollout.records[0].sampling
                == wanted
            )
            assert rollout._media(sample) == list(front.conversation.media)

    def test_the_media_are_those_that_the_model_saw(self):
        def turn(messages, data, exchange):
            front = served(messages, "A", labels=SERVED | {"exchange": exchange})
            asked, prompt = (
                request(picture(data), *messages[1:]),
                chat(messages, "A").prompt_token_ids,
            )
            return front, up("A", asked=asked, prompt=list(prompt), labels={"exchange": exchange})

        first, second = turn([HI], "QQ==", "1"), turn([HI, said("A"), MORE], "Qg==", "2")
        assert one(*first, *second).links[1].cause == "media_changed"
        assert one(*first, *turn([HI, said("A"), MORE], "QQ==", "2")).links[1].kind == "extends"


class TestEqualAttempts:
    def test_they_are_ambiguous_unless_it_makes_no_difference(self):
        front, first = served([HI], "Hello"), up("Hello")
        assert trained(front, first, up("Hello")) == ["Hello|"]
        for other in (
            up("Hello", logprob=-1),
            up("Hello", version="2"),
            up("Hello", prompt=[1]),
            up("Hello", ids=[1]),
            up("Hello", finish="abort"),
            up("Hello", model="other"),
            up("Hello", sampling={"temperature": 2}),
        ):
            assert reasons(front, first, other) == ["absent", "not_served", "not_served"]

    def test_whatever_tells_them_apart_is_used(self):
        def rivals(a, b, **options):
            return up(a, logprob=-1), up(b, **options), up(a, logprob=-2)

        thought, call = said("A", reasoning="two"), calling("ls", "{}", "two")
        assert source_of(served([HI], "A", id="x"), *rivals("A", "A", id="x", ids=[5])) == 2
        assert source_of(served([MORE], "A", id="x"), *rivals("A", "A", id="x")) == 2
        assert source_of(served([HI], thought), *rivals("A", thought)) == 2
        assert source_of(served([HI], call), *rivals(calling("ls", "{}"), call)) == 2
        assert source_of(served([HI], "A", usage=(0, 3)), *rivals("A", "A", ids=[5, 6, 7])) == 2
        assert source_of(served([HI], "OK"), guard("OK"), up("OK"), guard("OK")) == 2
        assert source_of(served([HI], "A"), up("A", logprob=-1, **CUT), up("A")) == 2
        assert source_of(chat([HI], "A", labels=SERVED), *rivals("A", "A")) == 2

    def test_each_served_choice_finds_its_own(self):
        front = served([HI], "B", "A", "A", "Made up")
        front = replace(front, findings=(finding("count_absent", 3), finding("count_absent", 0)))
        records = front, up("A", "C"), up("A", logprob=-1, prompt=[1]), up("B")
        assert sorted(trained(*records)) == ["A|", "A|", "B|"]
        assert reasons(*records) == ["absent", "not_served"]
        (record,) = one(*records).records
        assert [(f.code, f.choice) for f in record.findings] == [
            ("count_absent", 3),
            ("exchange_ambiguous", 3),
        ]
        assert record.prompt_token_ids is None and record.usage is None

    def test_choices_from_several_calls_to_one_prompt_can_extend_their_parent(self):
        later = [HI, said("A"), MORE]
        records = (
            chat([HI], "A"),
            served(later, "B", "C"),
            up("B", asked=later),
            up("C", asked=later),
        )
        assert trained(*records) == ["A|B|", "C|"]

    def test_one_reply_that_is_served_twice_is_trained_once(self):
        assert trained(served([HI], "A", "A"), up("A")) == ["A|"]

    def test_an_exchange_label_that_is_used_again_pairs_by_content(self):
        records = served([HI], "A"), served([MORE], "B"), up("B", asked=[MORE]), up("A"), up("C")
        assert (trained(*records), reasons(*records)) == (["A|", "B|"], ["not_served"])

    @pytest.mark.parametrize("texts", ["AB", "AA"])
    def test_turns_under_one_exchange_label_are_not_a_tool_loop(self, texts):
        turns = zip([[HI], [HI, said("A"), MORE]], texts, strict=True)
        records = [r for asked, text in turns for r in (served(asked, text), up(text, asked=asked))]
        assert [s.calls for s in one(*records).samples()] == [[records[0].id, records[2].id]]

    def test_two_rollouts_may_number_their_exchanges_alike(self):
        other = {"rollout": "s"}
        records = served([HI], "A"), served([HI], "A", labels=SERVED | other)
        found = streamtap.rollouts([*records, up("A", labels=other, logprob=-1), up("A")])
        assert [[s.logprobs[-1] for s in rollout.samples()] for rollout in found] == [[-0.5], [-1]]

    def test_a_side_or_an_exchange_label_alone_makes_no_exchange(self):
        for labels in ({"side": "upstream"}, {"exchange": "1"}, {"exchange": "1", "side": "left"}):
            records = served([HI], "A"), chat([HI], "A", labels=labels)
            assert (trained(*records), reasons(*records)) == (["A|"], ["absent"])

    @pytest.mark.parametrize("bare", [0, 1])
    def test_one_side_alone_may_name_the_rollout(self, bare):
        labels = [{"group": "g"}, {"group": "g"}]
        labels[bare] = {"rollout": None}
        for text in ("A", "Sorry."):
            rollout = one(served([HI], text, labels=SERVED | labels[0]), up("A", labels=labels[1]))
            assert rollout.labels == {"rollout": "r", "group": "g"}


class TestByIds:
    def test_ids_show_the_source_though_the_text_was_rewritten(self):
        source = up("Hello", asked=request(HI, model="policy"))
        front = chat([HI], "[redacted]", labels=SERVED, ids=list(source.choices[0].token_ids))
        assert source_of(front, up("[redacted]"), source) == 2

    def test_a_reply_with_its_own_ids_keeps_them_beside_a_guard(self):
        front = chat([HI], "OK", labels=SERVED)
        for other in (
            guard("OK"),
            up("OK", ids=[5]),
            generate(OPENING, "No"),
            served([HI], "OK", labels=UPSTREAM),
        ):
            assert source_of(front, other) == 0
            assert not one(front, other).records[0].findings

    def test_ids_that_the_proxy_made_or_cut_give_way_to_the_engines(self):
        source = up("OK", ids=[5, 6, 7])
        assert source_of(chat([HI], "OK", labels=SERVED, logprob=None), source) == 1
        assert source_of(chat([HI], "OK", labels=SERVED, ids=[6, 7]), source) == 1
        unverified = with_choice(chat([HI], "OK", labels=SERVED), verdict="unverified")
        assert source_of(unverified, source) == 1

    def test_a_side_with_no_prompt_ids_does_not_disagree(self):
        front, source = chat([HI], "A", labels=SERVED, ids=[5]), up("B", ids=[5])
        assert source_of(with_choice(front, prompt_token_ids=None), source) == 1
        assert reasons(front, with_choice(source, prompt_token_ids=None)) == ["prompt_missing"]


class TestIdsWithNoText:
    def test_the_only_such_call_is_the_source(self):
        policy = generate(OPENING, f"Hello{END}")
        for others in (
            [],
            [guard()],
            [generate("x", "y", labels=UPSTREAM | ASIDE)],
            [generate("x", "y", **CUT)],
        ):
            assert trained(served([HI], "Hello"), policy, *others) == ["Hello|"]

    def test_with_several_none_is(self):
        front = served([HI], "A")
        assert not trained(front, generate(OPENING, "A"), generate("Is it safe?", "Yes"))
        assert not trained(front, generate(OPENING, "A", "B"))
        assert not trained(served([HI], "A", "B"), generate(OPENING, "A"), generate(OPENING, "B"))
        assert not trained(front, served([MORE], "B"), generate(OPENING, "A"))
        assert not trained(front, generate(OPENING, "A"), up("A"), up("A", logprob=-1))

    def test_nor_is_it_beside_a_call_whose_record_is_missing(self):
        hole = streamtap.Record(
            id="h", labels={"rollout": "r"} | UPSTREAM, findings=(finding("record_missing"),)
        )
        rollout = one(served([HI], "A"), generate(OPENING, "A"), hole)
        assert not rollout.samples() and not rollout.complete

    def test_choices_pair_by_position(self):
        front = served([HI], "A", "Bc", usage=(0, 3))
        source = generate(OPENING, "A", "Bc")
        assert trained(front, source) == trained(front, replace(source, usage=None)) == ["A", "Bc"]

    @pytest.mark.parametrize(
        ("usage", "fits"),
        [((3, 2), True), ((0, 0), True), ((None, 2), True), ((3, 3), False), ((4, 2), False)],
    )
    def test_a_count_can_contradict_it(self, usage, fits):
        assert bool(trained(served([HI], "AB", usage=usage), generate([1, 2, 3], "AB"))) == fits

    def test_a_source_that_lost_tokens_is_still_known_by_its_count(self):
        source = with_choice(
            generate([1], "AB"), verdict="partial", token_ids=streamtap.TokenIds([65])
        )
        assert reasons(served([HI], "AB", usage=(1, 2)), source) == ["partial"]

    def test_a_call_with_neither_ids_nor_text_is_no_source(self):
        assert reasons(served([HI], "A"), served([HI], "", labels=UPSTREAM)) == [
            "absent",
            "not_served",
        ]


class TestChains:
    def resumed(self):
        return generate(OPENING, "Hel", finish="abort"), generate(f"{OPENING}Hel", f"lo{END}")

    def test_a_resumed_reply_is_one_sample_between_the_turns_around_it(self):
        def turn(exchange, messages, *pieces):
            opening = StubEngine.decode(StubEngine.render(request(*messages)))
            labels = {"exchange": exchange}
            yield served(messages, "".join(pieces), labels=SERVED | labels)
            for at, piece in enumerate(pieces):
                last = at == len(pieces) - 1
                yield generate(
                    opening + "".join(pieces[:at]),
                    piece + END * last,
                    finish="stop" if last else "abort",
                    labels=UPSTREAM | labels,
                )

        second = [HI, said("A"), MORE]
        records = [*turn("1", [HI], "A"), *turn("2", second, "B", "c", "d")]
        records += turn("3", [*second, said("Bcd"), MORE], "E")
        assert trained(*records, include_aborted=True) == ["A|Bcd|E|"]
        assert (trained(*records), reasons(*records)) == (["A|d|E|"], ["aborted"] * 2)

    @pytest.mark.parametrize(
        "usage", [(len(encode(OPENING)), 5), (2 * len(encode(OPENING)) + 3, 5)]
    )
    def test_the_served_count_may_be_of_all_its_pieces(self, usage):
        head = generate(OPENING, "xyz", finish="abort")
        records = served([HI], "xyzq", usage=usage), head, generate(f"{OPENING}xyz", f"q{END}")
        assert trained(*records, include_aborted=True) == ["xyzq|"]

    def test_pieces_with_text_are_put_together(self):
        head = up("Hel", ids=encode("Hel"), finish="abort")
        tail = up("lo", asked=[HI, said("Hel")], prompt=encode(f"{OPENING}Hel"))
        assert trained(served([HI], "Hello"), tail, head, include_aborted=True) == ["Hello|"]
        closer = up("", asked=[HI, said("Hel")], prompt=encode(f"{OPENING}Hel"))
        assert trained(served([HI], "Hel"), closer, head, include_aborted=True) == ["Hel|"]
        retokenised = up("lo", asked=[HI, said("Hel")], prompt=[1])
        assert trained(served([HI], "Hello"), retokenised, head) == ["lo|"]

    def test_a_stream_that_broke_is_resumed_from_its_ids(self):
        head = with_choice(up("x", "Hel", ids=encode("Hel"), **CUT), verdict="partial")
        head = replace(head, choices=head.choices[1:])
        tail = up("lo", asked={"prompt": "", "model": "m"}, prompt=encode(f"{OPENING}Hel"))
        rollout = one(front := served([HI], "Hello"), head, tail)
        assert (
            streamtap.Link(call=front.id, kind="unproven", parent=head.id, parent_choice=1)
            in rollout.links
        )
        assert (trained(front, head, tail), reasons(front, head, tail)) == (["lo|"], ["partial"])

    @pytest.mark.parametrize("text", ["Done", "Looking.Done"])
    def test_a_tool_loop_is_trained_whole(self, text):
        call = calling("ls", "{}", text="Looking.")
        first, last = (
            up("Other", call, labels={"turn": "1"}),
            up("Done", asked=[HI, call, result()]),
        )
        rollout = one(front := served([HI], text, labels=SERVED | {"env": "e"}), first, last)
        (sample,) = rollout.samples()
        assert [(s.call, s.choice, s.trained) for s in sample.segments] == [
            (first.id, 1, True),
            (front.id, 0, True),
        ]
        assert [(left.choice, left.reason) for left in rollout.left_out()] == [(0, "not_served")]
        assert rollout._labels(sample.calls) == {"rollout": "r", "env": "e"}

    def test_a_loop_whose_last_turn_is_relayed_is_trained_whole_too(self):
        last = up("B", asked=[HI, said("A"), MORE])
        assert trained(up("A"), last, again(last, SERVED)) == ["A|B|"]
        assert trained(up("A", labels=ASIDE), last, again(last, SERVED)) == ["B|"]

    def test_the_first_step_continues_what_the_client_echoed(self):
        later = [HI, said("A"), MORE]
        records = served(later, "Bc"), generate("Q", "B"), generate("QB", "c")
        rollout = one(first := chat([HI], "A"), *records)
        assert {link.call: link.parent for link in rollout.links}[records[1].id] == first.id
        assert rollout._final_sample(Admission()).calls == [records[1].id, records[0].id]

    def test_a_loop_of_three_is_served_as_all_its_turns(self):
        turns = [HI], [HI, said("A"), MORE], [HI, said("A"), MORE, said("B"), MORE]
        calls = [
            up(said(t, reasoning=t), asked=a, ids=[5]) for a, t in zip(turns, "ABC", strict=True)
        ]
        assert not reasons(served([HI], said("ABC", reasoning="ABC")), *calls)

    def test_ids_are_served_in_pieces_too(self):
        front = chat([HI], "[redacted]", labels=SERVED, ids=encode("Hel") + encode(f"lo{END}"))
        assert not reasons(front, *self.resumed(), include_aborted=True)
        twice = served([HI], "Hello"), served([MORE], "B"), up("B", asked=[MORE])
        head = up("Hel", ids=encode("Hel"), finish="length")
        tail = up("lo", asked=[HI, said("Hel")], prompt=encode(f"{OPENING}Hel"))
        assert sorted(trained(*twice, head, tail)) == ["B|", "Hello|"]

    def test_tokens_make_a_chain_whatever_the_system_prompt(self):
        prompt = encode(f"{OPENING}A{END}?")
        last = up("B", asked=[system("New"), HI, said("A"), MORE], prompt=prompt)
        assert trained(served([HI], "B"), up("A"), last) == ["A|B|"]

    def test_a_loop_that_drifts_loses_nothing(self):
        records = served([HI], "B"), up("A", ids=[5]), up("B", asked=[HI, said("A"), MORE])
        assert len(trained(*records)) == 2 and not reasons(*records)

    def test_a_draft_for_another_model_or_agent_is_not_a_step(self):
        later = [HI, said(LONG), MORE]
        for asked in (request(*later, model="other"), request(system("Judge"), *later)):
            assert reasons(served([HI], "B"), up(LONG), up("B", asked=asked)) == ["not_served"]

    def test_a_check_of_the_reply_is_not_a_part_of_it(self):
        checked = f"{OPENING}A{END}<|user|>Safe?{END}"
        for check in (up("Yes", asked=[HI, said("A"), MORE]), generate(checked, "Yes")):
            assert trained(served([HI], "A"), up("A"), check) == ["A|"]

    def test_no_client_continues_a_step(self):
        records = served([HI], "B"), up("A"), up("B", asked=[HI, said("A"), MORE])
        rollout = one(*records, fork := chat([HI, said("A"), user("Else")], "C"))
        assert [link.kind for link in rollout.links if link.call == fork.id] == ["unresolved"]

    def test_a_chain_passes_through_a_tier(self):
        inner = served([HI], "Hello")
        outer = served([HI], "Hello", labels=SERVED | {"exchange": "0"})
        records = outer, again(inner, UPSTREAM | {"exchange": "0"}), inner, *self.resumed()
        assert trained(*records, include_aborted=True) == ["Hello|"]

    def test_a_choice_that_is_served_is_no_step_to_another(self):
        turns = [HI], [HI, said("A"), MORE], [HI, said("A"), MORE, said("B"), MORE]
        calls = [up(text, asked=asked) for asked, text in zip(turns, "ABC", strict=True)]
        assert sorted(trained(served([HI], "A", "C"), *calls)) == ["A|B|", "C|"]

    def test_steps_share_the_fate_of_the_reply(self):
        left = served([HI], "Hello", findings=(finding("client_left"),))
        assert reasons(left, *self.resumed(), include_aborted=True) == ["not_served"] * 2
        steps = up("A"), up("Bc", asked=[HI, said("A"), MORE])
        assert reasons(served([HI], "B", **CUT), *steps) == ["aborted"] * 2


class TestAReplyInTwoHalves:
    def halves(self, first="H", labels=UPSTREAM):
        context = generate(OPENING, first, finish="context_only", labels=labels)
        return context, generate(OPENING, f"Hi{END}", labels=labels)

    def test_the_first_token_is_trained_once(self):
        for records in (self.halves(labels=None), (served([HI], "Hi"), *self.halves())):
            assert (trained(*records), reasons(*records)) == (["Hi|"], [])

    def test_a_token_that_the_other_worker_did_not_keep_was_not_served(self):
        for records in (self.halves("X", None), (served([HI], "Hi"), *self.halves("X"))):
            assert (trained(*records), reasons(*records)) == (["Hi|"], ["not_served"])

    def test_it_belongs_to_one_reply_to_its_own_prompt(self):
        context, reply = self.halves(labels=None)
        assert reasons(context, self.halves(labels=None)[0], reply) == ["not_served"]
        assert reasons(context, generate(OPENING.replace("Hi", "Ho"), "H", labels=None)) == [
            "not_served"
        ]
        assert reasons(context, again(reply, {"rollout": "s"})) == ["not_served"]


class TestDelivery:
    def test_a_reply_whose_client_had_left_is_not_served_nor_a_parent(self):
        late = served([HI], "A", findings=(finding("client_left"),)), up("A")
        assert reasons(*late, include_aborted=True) == ["not_served"]
        assert codes(one(*late).records[0]) == ["client_left"]
        assert links(late[0], chat([HI, said("A"), MORE], "B"))[1][0] == "unresolved"

    @pytest.mark.parametrize("code", ["stream_interrupted", "server_error", "stream_truncated"])
    def test_a_part_that_was_served_is_known_by_how_it_begins(self, code):
        front = served([HI], "Hel", status="truncated", findings=(finding(code),))
        assert reasons(front, up("Hello")) == [
            "not_served" if code == "stream_interrupted" else "aborted"
        ]
        assert codes(one(front, up("Hello")).records[0]) == [code]
        assert "absent" in reasons(front, up("Bye")) or code == "stream_interrupted"

    @pytest.mark.parametrize(
        ("part", "whole", "begins"),
        [
            (said("", reasoning="h"), said("A", reasoning="hm"), True),
            (said("", reasoning="x"), said("A", reasoning="hm"), False),
            (calling("ls", '{"a'), calling("ls", '{"a": 1}'), True),
            (calling("rm", '{"a'), calling("ls", '{"a": 1}'), False),
        ],
    )
    def test_reasoning_and_calls_can_be_cut_too(self, part, whole, begins):
        assert (reasons(served([HI], part, **CUT), up(whole)) == ["aborted"]) == begins

    def test_a_connection_that_ends_after_the_reply_takes_nothing_from_it(self):
        ended = {"findings": (finding("stream_interrupted"),)}
        assert trained(served([HI], "A", **ended), up("A")) == ["A|"]
        broken = chat([HI], "A", status="truncated", **ended)  # the client's own record
        assert reasons(broken) == ["aborted"]

    def test_a_reply_that_was_served_in_part_is_no_parent(self):
        assert (
            links(served([HI], "A", **CUT), chat([HI, said("A"), MORE], "B"))[1][0] == "unresolved"
        )

    def test_a_retry_in_the_same_exchange_gets_the_tokens(self):
        for fate in (CUT, {"findings": (finding("client_left"),)}):
            first, second = served([HI], "A", **fate), served([HI], "A")
            for source in (up("A"), generate(OPENING, "A")):
                assert [s.calls for s in one(first, second, source).samples()] == [[second.id]]

    def test_an_error_that_was_served_gives_nothing(self):
        rollout = one(stored(request(HI), {"error": {"message": "no"}}, SERVED), up("A"))
        assert [left.reason for left in rollout.left_out()] == ["not_served"]
        assert codes(rollout.records[0]) == ["server_error"]

    @pytest.mark.parametrize("finish", ["abort", None])
    def test_an_abort_shows_through_a_proxy_that_has_no_word_for_it(self, finish):
        rollout = one(served([HI], "A"), with_choice(up("A"), finish_reason=finish))
        assert rollout.records[0].choices[0].finish_reason == finish
        assert [left.reason for left in rollout.left_out()] == ["aborted"]

    def test_the_proxy_can_abort_too(self):
        assert reasons(served([HI], "A", finish="cancelled"), up("A")) == ["aborted"]

    def test_a_side_by_itself(self):
        assert trained(up("A")) == ["A|"] and one(served([HI], "A"))._calls[0].no_upstream
        for front in (chat([HI], "A", labels=SERVED), served([HI], "A", **CUT)):
            assert not one(front)._calls[0].no_upstream
