"""What a relay, a disk or a network can do to one event of a stream."""

import json
import re
from copy import deepcopy


def frames_of(body):
    """Split a saved body into the bytes of each event."""
    return [frame for frame in re.split(rb"(?<=\n\n)|(?<=\r\n\r\n)", body) if frame]


def drop(frames, at, offset):
    return [*frames[:at], *frames[at + 1 :]]


def repeat(frames, at, offset):
    return [*frames[: at + 1], *frames[at:]]


def repeat_later(frames, at, offset):
    later = at + 1 + offset % (len(frames) - at)
    return [*frames[:later], frames[at], *frames[later:]]


def cut_the_stream(frames, at, offset):
    return [*frames[:at], frames[at][: offset % len(frames[at])]]


def end_the_stream(frames, at, offset):
    return frames[:at]


def lose_the_tail(frames, at, offset):
    """The event keeps its blank line, so its neighbours are unharmed."""
    content = frames[at].rstrip()
    return _with(frames, at, content[: offset % len(content)] + frames[at][len(content) :])


def lose_the_head(frames, at, offset):
    return _with(frames, at, frames[at][1 + offset % len(frames[at]) :])


def run_into_the_next(frames, at, offset):
    return _with(frames, at, frames[at].rstrip() + b"\n" * (offset % 2))


def garble(frames, at, offset, byte=b"x"):
    """Overwrite one byte.

    No format has a checksum, so a number that turns into another number is beyond any client.
    `byte` is therefore never part of a number, nor white space, which could shorten one.
    """
    offset %= len(frames[at])
    return _with(frames, at, frames[at][:offset] + byte + frames[at][offset + 1 :])


def garble_the_encoding(frames, at, offset):
    return garble(frames, at, offset, b"\xff")


def come_before_the_opening(frames, at, offset):
    return [frames[at], *frames[:at], *frames[at + 1 :]]


def come_later(frames, at, offset):
    later = at + 1 + offset % (len(frames) - at)
    return [*frames[:at], *frames[at + 1 : later + 1], frames[at], *frames[later + 1 :]]


def take_the_tail_of_another(frames, others, at):
    """As when a proxy retries in mid-stream, and skips as many events as it has already sent."""
    return [*frames[:at], *others[at:]]


def take_one_event_of_another(frames, others, at):
    return _with(frames, at, others[at])


def _with(frames, at, frame):
    return [*frames[:at], frame, *frames[at + 1 :]]


MOVES = [come_before_the_opening, come_later]
MIXTURES = [take_the_tail_of_another, take_one_event_of_another]
REPEATS = [repeat, repeat_later]
LOSSES = [
    *(drop, cut_the_stream, end_the_stream, lose_the_tail, lose_the_head, run_into_the_next),
    *(garble, garble_the_encoding),
]


def key_offsets(frame):
    """A position inside each JSON key. Garbling there leaves valid JSON that lacks one field."""
    return [found.start() + 1 for found in re.finditer(rb'"\w+":', frame)]


_AWKWARD = [
    *(None, True, False, 0, -1, 1, 2**31, 2**63, 10**400, 0.5, float("nan"), float("-inf")),
    *("", "a", "\ud83e", "token_id:9999999999", "AAAA", [], {}, [None], [[]], [{}], [-1], ["a"]),
    *([[None, None]], {"": None}, json.loads("[" * 200 + "]" * 200)),
]


def _places(value):
    """Every (container, key) inside a JSON value."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def spoil_a_value(payload, random):
    """Put something of another type, size or meaning in one place of a JSON value."""
    if places := list(_places(payload)):
        container, key = random.choice(places)
        donor, donor_key = random.choice(places)
        container[key] = deepcopy(random.choice([*_AWKWARD, *[donor[donor_key]] * 5]))
