"""Reads a body live and from a log, which must agree."""

import json

from msgspec.structs import replace

import streamtap
from tests.corpus import capture, timeless
from tests.wire import DONE, sse


def read(body, **options):
    live = capture(body, **options)
    (replayed,) = streamtap.replay(body, strict=True, **options)
    assert repr(timeless(replace(replayed, source=None))) == repr(timeless(live))
    return live


def streamed(*payloads, **options):
    return read(sse(*payloads) + DONE, **options)


def whole(payload, **options):
    return read(json.dumps(payload).encode(), **options)


def calls(choice):
    return [(call.id, call.name, call.arguments) for call in choice.tool_calls]


def extras(choice):
    return [(extra.kind, extra.data) for extra in choice.extras]
