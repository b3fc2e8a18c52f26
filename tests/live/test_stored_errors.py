"""A stored error holds no credential and no text of the request. The caller gets all of it."""

import json
from urllib.parse import quote

import httpx
import pytest
from starlette.responses import JSONResponse

import streamtap

from .engine import ASK, CHAT
from .streams import EVENTS, SECRET

TEXT = "My PIN is 4711-0815,\nthe password's swordfish, für Zoë 密码是七七"
MESSAGE = {"role": "user", "content": TEXT}
REQUEST = {"model": "m", "messages": [MESSAGE]}
TELLTALES = ("4711", "0815", "swordfish", "PIN", "Zo", "密码", "u5bc6")

MARKED = [
    f"1 validation error: Field required [type=missing, input_value={MESSAGE!r}, input_type=dict]",
    f"[{{'type': 'missing', 'loc': ('body', 'x'), 'msg': 'Field required', 'input': {REQUEST!r}}}]",
    f"Field required [input_value={repr(MESSAGE)[:45]}...{repr(MESSAGE)[-22:]}, input_type=dict]",
    f"Bad body: {json.dumps(REQUEST)}",
    f"Bad body: {json.dumps(json.dumps(REQUEST))}",
    f"Cannot parse {TEXT!r}",
    f"Cannot parse {json.dumps(TEXT)}",
    f"Cannot parse `{TEXT[:16]}",
    "Invalid value: 'swordfish'",
]
BARE = [
    f"Could not apply the template to <|user|>{TEXT}<|end|>",
    "Flagged word swordfish",
    f"Too long: {TEXT[:12]}...{TEXT[-28:]}",
    f"GET /?q={quote(TEXT)} failed",
    f"Cannot parse {json.dumps(TEXT)[1:-1]}",
]


def forms(message):
    error = json.dumps({"error": {"message": message}}).encode()
    return [
        (400, error),
        (422, json.dumps({"detail": message}).encode()),
        (500, message.encode()),
        (200, b"".join(EVENTS[:2]) + b"data: %b\n\n" % error),
        (200, b"event: error\ndata: %b\n\n" % message.replace("\n", " ").encode()),
    ]


def stored(status, body, request):
    capture = streamtap.Capture(request=request, http_status=status, strict=True)
    capture.feed(body)
    record = capture.close()
    assert record.status == "error"
    return repr((record.error, record.findings))


@pytest.mark.parametrize(
    ("message", "request_"), [*((m, REQUEST) for m in MARKED + BARE), *((m, None) for m in MARKED)]
)
def test_no_text_of_the_request(message, request_):
    for status, body in forms(message):
        kept = stored(status, body, request_)
        assert not [word for word in TELLTALES if word in kept], kept


@pytest.mark.parametrize("field", ["type", "code"])
def test_no_quote_passes_for_the_name_of_an_error(field):
    def kept(name):
        return stored(400, json.dumps({"error": {"message": "No", field: name}}).encode(), REQUEST)

    assert "4711" not in kept("4711-0815")
    assert "abc123" not in kept("sk-abc123def456")
    assert "'E1042'" in kept("E1042")


@pytest.mark.parametrize(
    "message",
    [
        "Incorrect API key provided: sk-proj-********************hunter2. You can find yours at",
        "Received API Key = hunter2, Key Hash (Token) =0123456789abcdef0123456789hunter2",
        "Invalid header Authorization: Bearer hunter2",
        "Could not reach https://me:hunter2@host/v1/chat?key=hunter2&alt=sse",
        "Key AIzaSyhunter2 is not valid",
    ],
)
def test_no_credential_by_its_form(message):
    for status, body in forms(message):
        assert "hunter2" not in stored(status, body, REQUEST)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("ask", [None, "vllm"])
async def test_nor_one_that_only_the_call_shows_to_be_one(host, engine, store, ask):
    said = {"error": {"message": f"Who is opensesame? Not {SECRET}"}}
    engine.instead = lambda path, body: path == CHAT and JSONResponse(said, 401)
    async with host(ask=ask) as call:
        reply = await call(ASK | {"temperature": 1}, headers={"x-api-key": "opensesame"})
    assert reply.json() == said
    assert store.only().error.message == "Who is …? Not …"


def test_nor_one_in_the_query(store):
    refusal = httpx.MockTransport(lambda _: httpx.Response(403, json={"error": "No opensesame"}))
    with streamtap.attach(httpx.Client(transport=refusal), store.ledger) as http:
        http.post(f"http://engine{CHAT}?key=opensesame", json=ASK)
    assert store.only().error.message == "No …"


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is 4096 tokens. However, you requested 5000 tokens.",
        "The model `m` does not exist.",
        "'max_tokens' or 'max_completion_tokens' is too large: 9000.",
        "Invalid API key",
    ],
)
def test_the_servers_own_words_stay(message):
    capture = streamtap.Capture(request=REQUEST | {"user": "the maximum context"}, http_status=400)
    capture.feed(json.dumps({"error": {"message": message}}).encode())
    assert capture.close().error.message == message


@pytest.mark.parametrize("field", ["type", "code"])
def test_nor_in_an_errors_other_fields(field):
    capture = streamtap.Capture(request=REQUEST, http_status=400)
    capture.feed(json.dumps({"error": {"message": "No", field: f"Cannot parse {TEXT!r}"}}).encode())
    stored = getattr(capture.close().error, field)
    assert stored.startswith("Cannot parse") and not any(word in stored for word in TELLTALES)
