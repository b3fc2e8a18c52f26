"""What streamtap is measured against. Each function reads a list of chunks to its end."""

import importlib.util
import os

import anthropic
import httpx
import httpx2
import httpx_sse
import msgspec
import openai
import orjson

_HEADERS = {"content-type": "text/event-stream"}
_PROMPT = [{"role": "user", "content": "Hi"}]


class _Candidate(msgspec.Struct):
    token: str
    logprob: float


class _Entry(_Candidate):
    top_logprobs: list[_Candidate]


class _Logprobs(msgspec.Struct):
    content: list[_Entry]


class _Function(msgspec.Struct):
    arguments: str = ""


class _Call(msgspec.Struct):
    index: int
    function: _Function


class _Delta(msgspec.Struct):
    content: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(msgspec.Struct):
    index: int
    delta: _Delta
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    token_ids: list[int] | None = None


class ChatChunk(msgspec.Struct):
    choices: list[_Choice]
    prompt_token_ids: list[int] | None = None
    usage: dict | None = None


class ResponsesEvent(msgspec.Struct):
    type: str
    sequence_number: int
    item_id: str = ""
    output_index: int = 0
    delta: str = ""


class _TextDelta(msgspec.Struct):
    text: str = ""


class MessagesEvent(msgspec.Struct):
    type: str
    index: int = 0
    delta: _TextDelta | None = None


def floor(chunks, shape):
    """Split on blank lines and decode each event. It keeps nothing and checks nothing."""
    decode = msgspec.json.Decoder(shape).decode
    named = shape is not ChatChunk
    rest = b""
    for chunk in chunks:
        *events, rest = (rest + chunk).split(b"\n\n")
        for event in events:
            data = event.partition(b"\ndata: ")[2] if named else event[6:]
            if data != b"[DONE]":
                decode(data)


def plain_loop(chunks):
    """The loop that people write: it gathers text, ids and logprobs, and checks nothing."""
    response = httpx.Response(200, headers=_HEADERS, content=iter(chunks))
    text, ids, logprobs = [], [], []
    for event in httpx_sse.EventSource(response).iter_sse():
        if event.data == "[DONE]":
            break
        for choice in orjson.loads(event.data)["choices"]:
            text.append(choice["delta"].get("content") or "")
            ids += choice.get("token_ids") or ()
            if choice.get("logprobs"):
                logprobs += [entry["logprob"] for entry in choice["logprobs"]["content"]]


def _sdk(client_class, chunks):
    def reply(request):
        return httpx2.Response(200, headers=_HEADERS, content=iter(chunks))

    http = httpx2.Client(transport=httpx2.MockTransport(reply))
    return client_class(api_key="none", base_url="http://127.0.0.1", http_client=http)


def openai_chat(chunks):
    with _sdk(openai.OpenAI, chunks).chat.completions.stream(model="m", messages=_PROMPT) as stream:
        stream.until_done()


def openai_responses(chunks):
    with _sdk(openai.OpenAI, chunks).responses.stream(model="m", input="Hi") as stream:
        stream.until_done()


def anthropic_messages(chunks):
    client = _sdk(anthropic.Anthropic, chunks)
    with client.messages.stream(model="m", messages=_PROMPT, max_tokens=1) as stream:
        stream.until_done()


def has_litellm():
    return importlib.util.find_spec("litellm") is not None


def litellm_builder(chunks):
    """litellm's chunk models and its builder, without its client and logging."""
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # or importing it fetches a price list
    import litellm

    litellm.telemetry, litellm.suppress_debug_info = False, True
    events = b"".join(chunks).split(b"\n\n")[:-2]
    parsed = [litellm.ModelResponseStream(**orjson.loads(event[6:])) for event in events]
    litellm.stream_chunk_builder(parsed)
