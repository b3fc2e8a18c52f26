"""The official SDKs read the stub, check it against their types, and echo it back."""

import anthropic
import httpx
import openai
import pytest

from streamtap.testing import StubEngine, StubReply

from .calls import CHAT, HI, body_for, call
from .serving import serve

REPLIES = {
    "rich": StubReply("Hello 東京", reasoning="Hmm", tool_calls=[("a", {"x": "é"}), ("b", {})]),
    "fail": StubReply("abcd", fault="fail"),
    "crash": StubReply("abcd", fault="crash"),
}
CALLS = [("a", '{"x": "é"}'), ("b", "{}")]
REPLY_IDS = StubEngine.encode(
    '<think>Hmm</think>Hello 東京<tool_call>a<|arguments|>{"x": "é"}</tool_call>'
    "<tool_call>b<|arguments|>{}</tool_call><|end|>"
)
FIRST_CALL = StubEngine.encode("<|user|>Hi<|end|><|assistant|>") + REPLY_IDS
SECOND_PROMPT = FIRST_CALL + StubEngine.encode("<|tool|>ok<|end|><|assistant|>")
STRICT = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}


@pytest.fixture(scope="module")
def url():
    with serve(StubEngine(lambda request: REPLIES.get(request["model"]))) as url:
        yield url


@pytest.fixture(scope="module")
def gpt(url):
    with openai.OpenAI(base_url=f"{url}/v1", **STRICT) as client:
        yield client


@pytest.fixture(scope="module")
def claude(url):
    with anthropic.Anthropic(base_url=url, **STRICT) as client:
        yield client


def chat(client, stream, **request):
    if not stream:
        return client.chat.completions.create(**request)
    with client.chat.completions.stream(**request) as events:
        return events.get_final_completion()


def respond(client, stream, **request):
    if not stream:
        return client.responses.create(**request)
    with client.responses.stream(**request) as events:
        return events.get_final_response()


def message(client, stream, **request):
    if not stream:
        return client.messages.create(max_tokens=500, **request)
    with client.messages.stream(max_tokens=500, **request) as events:
        return events.get_final_message()


@pytest.mark.parametrize("stream", [True, False])
class TestAccumulated:
    def test_chat(self, gpt, stream):
        reply = chat(gpt, stream, model="rich", messages=HI, n=2, logprobs=True, top_logprobs=2)
        assert len(reply.choices) == 2
        for choice in reply.choices:
            said = choice.message
            assert (said.content, said.reasoning) == ("Hello 東京", "Hmm")
            assert [(c.function.name, c.function.arguments) for c in said.tool_calls] == CALLS
            assert choice.finish_reason == "tool_calls"
            assert len(choice.logprobs.content) == len(REPLY_IDS)

        echo = [*HI, said.model_dump(), {"role": "tool", "tool_call_id": "1", "content": "ok"}]
        flags = {"return_token_ids": True}
        second = chat(gpt, False, model="rich", messages=echo, extra_body=flags)
        assert second.prompt_token_ids == StubEngine.render({"messages": echo}) == SECOND_PROMPT

    def test_responses(self, gpt, stream):
        logprobs = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
        reply = respond(gpt, stream, model="rich", input="Hi", **logprobs)
        thought, _, *calls = reply.output
        assert (reply.output_text, thought.content[0].text) == ("Hello 東京", "Hmm")
        assert [(call.name, call.arguments) for call in calls] == CALLS

        output = [item.model_dump(warnings=False) for item in reply.output]
        echo = [*HI, *output, {"type": "function_call_output", "call_id": "1", "output": "ok"}]
        assert StubEngine.render({"input": echo}) == SECOND_PROMPT

    def test_messages(self, claude, stream):
        reply = message(claude, stream, model="rich", messages=HI)
        thought, said, *calls = reply.content
        assert (said.text, thought.thinking, reply.stop_reason) == ("Hello 東京", "Hmm", "tool_use")
        assert thought.signature
        assert [(call.name, call.input) for call in calls] == [("a", {"x": "é"}), ("b", {})]

        result = {"type": "tool_result", "tool_use_id": "1", "content": "ok"}
        blocks = [block.model_dump(warnings=False) for block in reply.content]
        echo = [
            *HI,
            {"role": "assistant", "content": blocks},
            {"role": "user", "content": [result]},
        ]
        assert StubEngine.render({"messages": echo}) == SECOND_PROMPT
        second = message(claude, stream, model="rich", messages=echo)
        assert second.usage.input_tokens == len(SECOND_PROMPT)


def test_the_sdks_raise_a_failure_in_band(gpt, claude):
    with pytest.raises(openai.APIError, match="scripted"):
        chat(gpt, True, model="fail", messages=HI)
    with pytest.raises(anthropic.APIError, match="scripted"):
        message(claude, True, model="fail", messages=HI)
    *_, last = gpt.responses.create(model="fail", input="Hi", stream=True)
    assert last.type == "response.failed"


def test_a_crash_breaks_the_connection(url):
    with pytest.raises(httpx.RemoteProtocolError):
        httpx.post(url + CHAT, json=body_for(CHAT, model="crash"), trust_env=False)


def test_an_unscripted_model_calls_a_tool_and_then_answers(gpt):
    (model,) = gpt.models.list()
    request = {"model": model.id, "tools": [{"type": "function", "function": {"name": "find"}}]}
    first = chat(gpt, False, messages=HI, reasoning_effort="low", **request).choices[0].message
    assert first.reasoning
    assert [call.function.name for call in first.tool_calls] == ["find"]
    history = [*HI, first, {"role": "tool", "tool_call_id": "1", "content": "ok"}]
    second = chat(gpt, False, messages=history, **request).choices[0].message
    assert second.content
    assert second.tool_calls is None


@pytest.mark.parametrize(
    "reply",
    [StubReply("Hello", reasoning="Hmm"), StubReply(token_ids=list(b"Hello"))],
    ids=["reasoning left out", "spelled with other ids"],
)
def test_the_same_text_can_drift(reply):
    first = call(StubEngine(reply), CHAT)
    (choice,) = first.choices
    assert choice.text == "Hello"
    echo = StubEngine.render({"messages": [*HI, {"role": "assistant", "content": "Hello"}, *HI]})
    prompt = list(first.prompt_token_ids)
    assert echo[: len(prompt)] == prompt
    assert echo[len(prompt)] != choice.token_ids[0]
