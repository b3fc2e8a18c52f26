"""Property 5: the parser agrees with httpx-sse, and the merger with the official SDKs.

Each of the peers' known faults is shown by a test here, so an exclusion cannot outlive its reason.
"""

import json

import anthropic
import httpx
import httpx2
import httpx_sse
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState

from streamtap.stages import SSEParser

from .calls import calls
from .encoders import WIRES
from .framing import Framing, cut, read_sizes

_SSE = {"content-type": "text/event-stream"}
_SDK_FRAMINGS = st.builds(
    Framing,
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    space=st.sampled_from([" ", ""]),
    escaped=st.booleans(),
    keep_alive=st.sampled_from(["", ": keep-alive\n\n"]),
)
_LINES = st.tuples(
    st.sampled_from(["data", "data", "data", "event", "id", "retry", "", "Data", " data", "x"]),
    st.sampled_from([":", ": ", ":  ", ""]),
    st.text("a1: \t\0é🦙\u2028\x85\x0b", max_size=4),
).map("".join)
_ENDS = st.sampled_from(["\n", "\n", "\r\n", "\r", "\n\n", "\r\n\r\n"])
_STREAMS = st.lists(st.tuples(_LINES, _ENDS).map("".join), max_size=12).map("".join).map(str.encode)


def _our_events(chunks):
    parser = SSEParser()
    events = [event for chunk in chunks for event in parser.feed(chunk)] + parser.close()
    return [(event.event, event.data.decode(), event.id) for event in events]


def _httpx_sse_events(body):
    source = httpx_sse.EventSource(httpx.Response(200, headers=_SSE, content=body))
    return [(event.event, event.data, event.id) for event in source.iter_sse()]


@given(_STREAMS, read_sizes)
def test_the_parser_agrees_with_httpx_sse(body, sizes):
    ours, theirs = _our_events(cut(body, sizes)), _httpx_sse_events(body)
    assert [event for event in ours if event[1]] == [event for event in theirs if event[1]]


def test_known_fault_httpx_sse_loses_the_first_event_after_a_bom():
    body = b"\xef\xbb\xbfdata: a\n\n"
    assert (_our_events([body]), _httpx_sse_events(body)) == ([("message", "a", "")], [])


def test_known_fault_httpx_sse_makes_events_that_have_no_data():
    body = b"id: 1\n\n"
    assert (_our_events([body]), _httpx_sse_events(body)) == ([], [("message", "", "1")])


class _Server:
    """Answers an SDK's requests, in memory, with the body it was last given."""

    def __init__(self, sdk):
        transport = httpx2.MockTransport(
            lambda _: httpx2.Response(200, headers=_SSE, content=self._body)
        )
        http_client = httpx2.Client(transport=transport)
        self._client = sdk(api_key="none", base_url="http://127.0.0.1", http_client=http_client)

    def client_for(self, body):
        self._body = body
        return self._client


_OPENAI, _ANTHROPIC = _Server(openai.OpenAI), _Server(anthropic.Anthropic)


def _accumulated_chat(body):
    state = ChatCompletionStreamState()
    for chunk in _OPENAI.client_for(body).chat.completions.create(
        model="m", messages=[], stream=True
    ):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@given(calls(WIRES["vllm-chat"], framings=_SDK_FRAMINGS))
def test_chat_agrees_with_the_openai_sdk(call):
    record, completion = call.record(), _accumulated_chat(call.body)
    assert record.usage.completion_tokens == completion.usage.completion_tokens
    for ours, theirs in zip(record.choices, completion.choices, strict=True):
        assert (ours.index, ours.finish_reason) == (theirs.index, theirs.finish_reason)
        assert ours.text == theirs.message.content
        assert ours.reasoning == getattr(theirs.message, "reasoning", "")
        assert ours.logprobs == [entry.logprob for entry in theirs.logprobs.content]
        assert [(c.id, c.name, c.arguments) for c in ours.tool_calls] == [
            (c.id, c.function.name, c.function.arguments) for c in theirs.message.tool_calls or ()
        ]


def _chat_body(*choices):
    chunk = {"id": "r", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    events = [json.dumps(chunk | {"choices": [{"index": 0, **choice}]}) for choice in choices]
    return "".join(f"data: {event}\n\n" for event in events).encode()


def test_known_fault_the_openai_sdk_keeps_only_the_first_chunks_ids():
    body = _chat_body(*({"delta": {"content": "a"}, "token_ids": [id]} for id in (0, 1, 2)))
    assert _accumulated_chat(body).choices[0].token_ids == [0]


def test_known_fault_the_openai_sdk_needs_choices_to_open_in_order():
    body = _chat_body(*({"index": index, "delta": {"content": "a"}} for index in (1, 0)))
    with pytest.raises(IndexError):
        _accumulated_chat(body)


@given(calls(WIRES["responses"], framings=_SDK_FRAMINGS))
def test_responses_agrees_with_the_openai_sdk(call):
    with _OPENAI.client_for(call.body).responses.stream(model="m", input="") as stream:
        events = list(stream)
    # The SDK's own sums of the deltas, and not the final object, which it only passes on.
    text = [e.snapshot for e in events if e.type == "response.output_text.delta"]
    arguments = {
        e.item_id: e.snapshot for e in events if e.type == "response.function_call_arguments.delta"
    }
    (ours,) = call.record().choices
    assert ours.text == "".join(text[-1:])
    assert [c.arguments for c in ours.tool_calls] == list(arguments.values())
    assert ours.finish_reason == events[-1].response.status


@given(calls(WIRES["messages"], framings=_SDK_FRAMINGS))
def test_messages_agrees_with_the_anthropic_sdk(call):
    client = _ANTHROPIC.client_for(call.body)
    with client.messages.stream(model="m", messages=[], max_tokens=9) as stream:
        theirs = stream.get_final_message()
    record = call.record()
    (ours,) = record.choices
    assert ours.text == "".join(b.text for b in theirs.content if b.type == "text")
    assert ours.reasoning == "".join(b.thinking for b in theirs.content if b.type == "thinking")
    assert [(c.id, c.name, json.loads(c.arguments)) for c in ours.tool_calls] == [
        (b.id, b.name, b.input) for b in theirs.content if b.type == "tool_use"
    ]
    assert ours.finish_reason == theirs.stop_reason
    assert record.usage.completion_tokens == theirs.usage.output_tokens
