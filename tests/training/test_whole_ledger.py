"""A ledger is read a few rollouts at a time, with the result of reading it whole."""

import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import streamtap
from streamtap._training import batches
from tests.ledger.stores import write

from .calls import call, exported, main

LONG_ID = "cmpl-4be0643f1d98573b97cdca98a65347dd"


class Memory:
    """A sink with no methods for episodes."""

    def __init__(self, records=()):
        self.records = list(records)

    def write(self, marks, records):
        self.records += records

    def read(self, rollout=None):
        return (r for r in self.records if rollout in (None, r.labels.get("rollout")))

    def close(self):
        pass


def test_audit_and_export_take_a_sink(tmp_path):
    records = [call([1], [2], rollout="a"), call([1, 2], [3], rollout="a"), call([4], [5])]
    write(tmp_path, records)
    rows, summary = exported(tmp_path)
    assert len(rows) == 2 and streamtap.audit(Memory(records)) == summary
    with ThreadPoolExecutor(2) as pool:
        assert exported(Memory(records), executor=pool) == (rows, summary)


@pytest.mark.parametrize("labels", [("a", "a"), ("a", None), (None, "a"), (None, None), ("a", "b")])
def test_a_second_recording_is_trained_once_however_far_it_lies(path, labels):
    first, second = (call([1], [2], id=LONG_ID, **{"rollout": it} if it else {}) for it in labels)
    write(path, [first, *(call([n], [n], rollout=str(n)) for n in range(3, 143))], commit_timeout=0)
    write(path, [second])
    with ThreadPoolExecutor(2) as pool:
        rows, summary = exported(path, executor=pool)
    assert [row["token_ids"] for row in rows].count([1, 2]) == 1
    assert (summary.trainable_tokens, summary.warnings["duplicate_calls"]) == (141, 1)


def test_a_server_that_repeats_one_id_does_not_join_every_rollout(tmp_path):
    write(tmp_path, [call([n], [n], id="cmpl-1", rollout=str(n)) for n in range(1, 5)])
    assert [len(part.stored_rollouts) for part in batches.parts(tmp_path)] == [1] * 4


few = st.lists(st.integers(1, 2), min_size=1, max_size=3)
drawn = st.tuples(
    few,
    few,
    st.sampled_from([None, "x", LONG_ID]),
    st.sampled_from([{}, {}, {"rollout": "a"}, {"rollout": "b"}]),
    st.sampled_from([{}, {}, *({"exchange": "1", "side": it} for it in ("served", "upstream"))]),
)


@settings(max_examples=60, deadline=None)
@example(
    [([1], [1], None, {}, {}), ([1], [1], None, {"rollout": "a"}, {}), ([1, 1], [2], None, {}, {})]
)
@given(st.lists(drawn, max_size=7))
def test_parts_give_what_the_whole_does(calls):
    records = [
        replace(call(prompt, ids), response_id=id, labels=labels | side)
        for prompt, ids, id, labels, side in calls
    ]
    in_parts, _ = exported(Memory(records))
    whole = streamtap.rows(streamtap.rollouts(records))
    assert sorted(in_parts, key=json.dumps) == sorted(whole, key=json.dumps)


@pytest.mark.parametrize("labels", [{"rollout": "long"}, {}])
def test_a_long_rollouts_prompts_are_not_held_apart(tmp_path, labels):
    template, ids, records = call([1], [2], **labels), streamtap.TokenIds(range(1, 20_000)), []
    for turn in range(150):
        choices = (replace(template.choices[0], prompt_token_ids=ids),)
        own = {"id": f"{turn:03}", "response_id": str(turn), "prompt_token_ids": ids}
        records.append(replace(template, choices=choices, **own))
        ids += [2, 3]
    write(tmp_path, records)
    tracemalloc.start()
    summary = streamtap.audit(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (summary.samples, summary.trainable_tokens) == (1, 150)
    assert peak < sum(4 * len(record.prompt_token_ids) for record in records) / 3


def end(ledger, group, token, failed=False):
    episode = ledger.episode(group=group)
    ledger.write(call([1], [token], rollout=episode.id))
    episode.finish(failed=failed)


def test_export_after_a_cursor_writes_each_group_once(path, tmp_path, capsys):
    def step(*after):
        output = tmp_path / "step.jsonl"
        done = main(capsys, "export", path, "--group-size", 2, "-o", output, *after)
        (cursor,) = done.lines
        rows = map(json.loads, output.read_text().splitlines())
        return sorted(row["token_ids"][1] for row in rows), ("--after", cursor), done.err

    with streamtap.Ledger(path) as ledger:
        end(ledger, "a", 2)
        tokens, after, _ = step()
        assert tokens == []
        end(ledger, "b", 3)
        end(ledger, "a", 4)
        tokens, after, _ = step(*after)
        assert tokens == [2, 4] and step(*after)[0] == []
        end(ledger, "b", 5, failed=True)
        tokens, last, said = step(*after)
    assert tokens == [3] and "as episode_failed" in said and step(*last)[0] == []
    piped = main(capsys, "export", path, "--group-size", 2, *after)
    assert len(piped.lines) == 1 and step("--after", piped.err.splitlines()[-1])[0] == []


@pytest.mark.parametrize("flags", [("--after", "nonsense"), ("--shape", "prime-rl")])
def test_an_export_that_fails_gives_no_cursor_and_keeps_the_old_file(path, tmp_path, capsys, flags):
    with streamtap.Ledger(path) as ledger:
        end(ledger, "a", 2)
    (output := tmp_path / "step.jsonl").write_text("old")
    done = main(capsys, "export", path, "--group-size", 1, "-o", output, *flags)
    assert (done.status, done.out, output.read_text()) == (2, "", "old")
