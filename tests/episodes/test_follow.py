import asyncio
import gzip
import shutil
import threading
import time

import anyio
import pytest
from msgspec.structs import replace

import streamtap
from tests.ledger.stores import bytes_read, damage
from tests.records import record

from .playing import call, groups, members, play, running_call, trained


def test_a_group_comes_when_it_is_full_and_more_members_make_another(ledger, other, path):
    play(ledger, "a1", "a"), play(other, "b1", "b"), play(other, "a2", "a", failed=True)
    play(ledger, "solo"), play(ledger, "a3", "a"), play(other, "a4", "a"), play(other, "a5", "a")
    call(ledger, 5, rollout="labelled", group="b")
    ledger.episode(rollout="open", group="b")
    found = groups(path, group_size=2)
    assert [(g.id, [r.id for r in g.rollouts], g.dropped) for g in found] == [
        ("a", ["a1"], {"a2": "episode_failed"}),
        ("solo", ["solo"], {}),
        ("a", ["a3", "a4"], {}),
    ]
    (first,) = found[0].rollouts
    assert (first.reward, first.group, trained(first)) == (1.0, "a", [7, 8])


def test_each_cursor_gives_the_rest_with_what_was_half_filled(ledger, other, path):
    for member in range(2):
        for group in "abc":
            play((ledger, other)[member], f"{group}{member}", group)
    expected = [["a0", "a1"], ["b0", "b1"], ["c0", "c1"]]
    found = groups(path, group_size=2)
    assert members(found) == expected
    for done, group in enumerate(found, 1):
        assert members(groups(path, group_size=2, after=group.cursor + "\n")) == expected[done:]


def test_an_end_that_is_repeated_gives_nothing_more(ledger, other, path):
    play(ledger, "r\ud83e", "g\ud83e"), play(ledger, "solo")
    (group,) = groups(path, group_size=2)
    for name in ("solo", "r\ud83e"):
        other.episode(rollout=name).finish(failed=True)
    assert groups(path, group_size=2, after=group.cursor) == []
    play(ledger, "s", "g\ud83e")
    (group,) = groups(path, group_size=2, after=group.cursor)
    assert group.dropped == {"r\ud83e": "episode_failed"}


def test_an_episode_with_a_hole_is_dropped(ledger, path):
    with ledger.episode(rollout="running"):
        stream = running_call(ledger, 5)
    with ledger.episode(rollout="damaged"):
        damaged = call(ledger, 5)
    shutil.copytree(path.parent, copied := path.parent / "copy")
    stream.close()
    damage(copied / path.name, damaged)
    with pytest.warns(UserWarning, match="damaged"):
        found = groups(copied / path.name, abandon_after=0)
    assert [group.dropped for group in found] == [
        {"running": "incomplete_rollout"},
        {"damaged": "incomplete_rollout"},
    ]


def test_an_unlabelled_side_comes_with_its_episode_and_no_read_of_all(ledger, path):
    ledger.write(replace(record(range(500_000), [1]), response_id="unrelated"))
    upstream = call(ledger, 5, 6, text="hi", exchange="x", side="upstream")
    with ledger.episode():
        call(ledger, text="hi", exchange="x", side="served")
    with ledger.episode():  # as the middleware records an engine
        call(ledger, 7, exchange="y", side="served")
    groups(path)
    before = bytes_read()
    (proxied,), (direct,) = (group.rollouts for group in groups(path))
    assert proxied.records[0].choices[0].token_ids == upstream.choices[0].token_ids
    assert trained(direct) == [7] and bytes_read() - before < 1_000_000


def test_tokens_are_found_behind_two_proxies_that_label_nothing(ledger, path):
    def write(response, *ids, **labels):
        made = record((1, 2), ids, text="hi", request=ask, **labels)
        ledger.write(replace(made, response_id=f"chatcmpl-{response * 24}"))

    ask = {"messages": [{"role": "user", "content": "Hello"}]}
    write("c", 5, 6, exchange="inner", side="upstream")
    write("b", exchange="inner", side="served")
    write("b", exchange="outer", side="upstream")
    write("a", exchange="outer", side="served")
    with ledger.episode():
        write("a")
    ((rollout,),) = (group.rollouts for group in groups(path))
    assert trained(rollout) == [5, 6]


def test_an_unlabelled_side_with_no_record_counts_as_in_an_export(ledger, path):
    stream = running_call(ledger, 5, exchange="x", side="served")
    with ledger.episode():
        call(ledger, 5, exchange="x", side="upstream")
    (group,), (exported,) = groups(path), streamtap.rollouts(path)
    stream.close()
    assert [trained(member) for member in group._all] == [trained(exported)] == [[]]


def test_a_reply_that_episodes_share_is_trained_on_in_the_first_that_is_yielded(ledger, path):
    episodes = [
        ledger.episode(rollout=name, group=name[0]) for name in ["a1", "a2", "b1", "b2", "c1", "c2"]
    ]
    for episode in episodes:
        reply = record([1, 2], [5], rollout=episode.id)
        ledger.write(replace(reply, response_id="chatcmpl-9f8e7d6c5b4a39281706"))
    for episode in reversed(episodes):
        episode.finish(failed=episode.id == "c2")
    found = [(r.id, trained(r)) for group in groups(path, group_size=2) for r in group.rollouts]
    assert found == [("c1", [5]), ("b2", []), ("b1", []), ("a2", []), ("a1", [])]


def test_a_waiting_follower_gets_a_group_and_stops_at_its_timeout(ledger, path):
    (timer := threading.Timer(0.05, play, [ledger, "r"])).start()
    assert next(streamtap.follow(path)).id == "r"
    timer.join()
    assert members(streamtap.follow(path, timeout=0.05)) == [["r"]]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_async_for(ledger, path, backend):
    async def main():
        return [group async for group in streamtap.follow(path, timeout=0.01)]

    play(ledger, "a"), play(ledger, "b")
    assert members(anyio.run(main, backend=backend)) == [["a"], ["b"]]


def test_a_wait_that_is_cancelled_loses_no_group(ledger, path):
    async def main():
        following = streamtap.follow(path, timeout=0)
        task = asyncio.create_task(anext(following))
        for _ in range(5):  # until its thread is at work
            await asyncio.sleep(0)
        task.cancel()
        first = await asyncio.gather(task, return_exceptions=True)
        return [g for g in first if isinstance(g, streamtap.Group)] + [g async for g in following]

    play(ledger, "a"), play(ledger, "b")
    assert members(asyncio.run(main())) == [["a"], ["b"]]


def test_a_silent_episode_is_abandoned_once_and_for_all(ledger, path):
    slow = ledger.episode(rollout="slow", group="g")
    play(ledger, "quick", "g")
    assert groups(path, group_size=2, abandon_after=60) == []
    group = next(streamtap.follow(path, group_size=2, abandon_after=0.05))
    assert (members([group]), group.dropped) == ([["quick", "slow"]], {"slow": "episode_abandoned"})
    slow.finish()
    assert groups(path, group_size=1, after=group.cursor) == []


def test_a_silence_that_came_before_the_follower_counts(ledger, path):
    ledger.episode(rollout="killed")
    time.sleep(0.12)
    assert members(groups(path, abandon_after=0.1)) == [["killed"]]


def test_a_writers_clock_abandons_nothing_and_each_call_is_a_sign_of_life(
    ledger, path, monkeypatch
):
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: 1.0)
    ledger.episode(rollout="r")
    monkeypatch.setattr(time, "time", lambda: now)
    cursor = None
    for alive in (True, True, True, False):
        if alive:
            call(ledger, 5, rollout="r")
        play(ledger)
        found = groups(path, after=cursor, abandon_after=100)
        assert any("r" in group.dropped for group in found) != alive
        cursor, now = found[-1].cursor, now + 101


def test_an_episode_waits_for_the_file_that_has_its_calls(tmp_path):
    runs = tmp_path / "runs"
    with streamtap.Ledger(runs) as ledger, ledger.episode(rollout="r"):
        before = set(runs.glob("*.jsonl"))
        with streamtap.Ledger(runs) as proxy:
            call(proxy, 5)
    (late,) = set(runs.glob("*.jsonl")) - before
    content = late.read_bytes()
    late.unlink()
    with streamtap.Ledger(runs) as ledger:
        play(ledger, "next")
    (group,) = groups(runs)
    assert groups(runs, after=group.cursor, abandon_after=0)[0].dropped == {
        "r": "incomplete_rollout"
    }
    late.write_bytes(content[: content.index(b"\n", content.index(b'"begin"')) + 1])
    assert groups(runs, after=group.cursor) == []
    late.write_bytes(content)
    (arrived,) = groups(runs, after=group.cursor)
    assert trained(arrived.rollouts[0]) == [5]


def test_files_may_arrive_in_any_order_and_any_form(tmp_path):
    there, here = tmp_path / "there", tmp_path / "here"
    here.mkdir()
    with streamtap.Ledger(there, max_file_bytes=1500) as ledger:
        played = [play(ledger) for _ in range(6)]
    files, found, cursor = sorted(there.glob("*.jsonl")), [], None
    assert len(files) > 3
    for number, file in enumerate([*files[::-2], *files[-2::-2], files[0]]):
        (here / f"{number}.gz").write_bytes(gzip.compress(file.read_bytes()))
        found += groups(here, after=cursor)
        cursor = found[-1].cursor if found else None
    assert sorted(group.rollouts[0].id for group in found) == sorted(played)


def test_a_cursor_does_not_grow_with_what_it_has_passed(ledger, path):
    for _ in range(20):
        ledger.episode().finish()
    assert max(len(group.cursor) for group in groups(path)) < 250


def test_a_damaged_cursor_is_refused(ledger, path):
    play(ledger)
    cursor = groups(path)[0].cursor
    changed = [cursor[:at] + "AB"[cursor[at] == "A"] + cursor[at + 1 :] for at in (0, 9, -9, -2)]
    for bad in ["é\ud83e", cursor[:-1], cursor[1:], cursor + "0", *changed]:
        with pytest.raises(streamtap.Error, match="is damaged"):
            streamtap.follow(path, after=bad)
    with pytest.raises(streamtap.Error, match="a cursor is a string"):
        streamtap.follow(path, after=cursor.encode())


@pytest.mark.parametrize("name", ["elsewhere", "elsewhere.db"])
def test_a_cursor_from_another_ledger_is_refused(ledger, path, name):
    play(ledger, "r")
    with streamtap.Ledger(elsewhere := path.with_name(name)) as second:
        for _ in range(2):
            with pytest.raises(streamtap.Error, match="from another ledger"):
                streamtap.follow(elsewhere, after=groups(path)[0].cursor)
            play(second)


def test_a_cursor_works_on_a_copy_but_not_on_an_older_one(tmp_path):
    for name in ("a", "b"):
        with streamtap.Ledger(tmp_path / "runs.db") as ledger:
            play(ledger, name)
        shutil.copy(tmp_path / "runs.db", tmp_path / f"{name}.db")
    first, second = groups(tmp_path / "runs.db")
    assert members(groups(tmp_path / "b.db", after=first.cursor)) == [["b"]]
    with pytest.raises(streamtap.Error, match="restored from a backup"):
        streamtap.follow(tmp_path / "a.db", after=second.cursor)


def test_a_group_needs_a_size_and_asking_again_skips_nothing(ledger, path):
    play(ledger, "r", "g"), play(ledger, "solo")
    following = streamtap.follow(path, timeout=0)
    for _ in range(2):
        with pytest.raises(streamtap.Error, match="pass group_size="):
            next(following)


@pytest.mark.parametrize(
    "options",
    [
        {"group_size": 0},
        {"group_size": 2.0},
        {"group_size": True},
        {"timeout": -1},
        {"timeout": "1"},
        {"abandon_after": float("nan")},
    ],
)
def test_bad_arguments_are_refused_at_once(tmp_path, options):
    with pytest.raises(streamtap.Error, match=f"{next(iter(options))} must be"):
        streamtap.follow(tmp_path, **options)


def test_a_missing_ledger_is_refused_at_once(path):
    with pytest.raises(streamtap.Error, match="there is no ledger"):
        streamtap.follow(path)
