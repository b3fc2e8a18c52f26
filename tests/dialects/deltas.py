"""Reads Chat payloads as far as their deltas."""

import json

from streamtap._core.deltas import Event, Step
from streamtap._wire.dialects.openai_chat import OpenAIChat


def encoded(payload):
    return json.dumps(payload).encode()


def last_deltas(*payloads):
    """Those of the last payload, less steps that add nothing."""
    dialect = OpenAIChat()
    *_, deltas = (dialect.read(Event(encoded(payload))) for payload in payloads)
    return [d for d in deltas if not (isinstance(d, Step) and d == Step(d.choice))]
