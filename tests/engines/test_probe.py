import json
import socket

import anyio
import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response, StreamingResponse

from streamtap._cli import main
from streamtap._probe.server import base_url, proxies_for
from streamtap.testing import StubEngine, StubReply
from tests.corpus import CASES

from .calls import CHAT, GENERATE, RESPONSES, Exchange
from .serving import serve

KEY = "sk-very/secret"


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("STREAMTAP_API_KEY", raising=False)


class Fake:
    """A server that lists one model, and gives every other request to `answer(path, body)`."""

    def __init__(self, answer, owner="someone", models=None):
        self.answer = answer
        self.models = models or JSONResponse({"data": [{"id": "m", "owned_by": owner}]})
        self.requests, self.generations = [], []

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return
        request = Request(scope, receive)
        body = await request.json() if request.method == "POST" else None
        self.requests.append((request.headers.get("authorization"), body))
        if body is not None and not scope["path"].endswith(("/render", "/tokenize")):
            self.generations.append(body)
        response = self.models if body is None else await self.answer(scope["path"], body)
        await response(scope, receive, send)


def recordings(cases):
    """Answers with what a real engine sent, looked up by path and by `stream`."""

    async def answer(path, body):
        name = cases.get((path, body.get("stream", False)))
        return Response(CASES[name].body) if name else Response(status_code=404)

    return answer


def always(response):
    async def answer(path, body):
        return response

    return answer


async def nameless_stub(path, body):
    exchange = await Exchange(path, body).run(StubEngine())
    return Response(b"".join(exchange.chunks).replace(b"vllm-stub", b"fp"), exchange.status)


@pytest.fixture
def probe(capsys):
    """Returns the JSON report, with its endpoints by path and `stream`, and the plain one."""

    def run(app, *flags):
        with serve(app) as url:
            assert main(["probe", url, "--json", *flags]) == 0
            report = json.loads(capsys.readouterr().out)
            assert main(["probe", url, *flags]) == 0
        report["endpoints"] = {(row["path"], row["stream"]): row for row in report["endpoints"]}
        return report, capsys.readouterr().out

    return run


@pytest.fixture
def failure(capsys):
    def run(url, *flags):
        assert main(["probe", url, *flags]) == 2
        out, err = capsys.readouterr()
        assert (out, err.count("\n")) == ("", 1)
        return err

    return run


def exact(report):
    return {key for key, row in report["endpoints"].items() if row["exact"]}


def test_vllm(probe):
    report, text = probe(StubEngine())
    assert (report["engine"], report["model"], report["exact"]) == ("vllm", "stub", True)
    assert exact(report) == {(p, s) for p in (CHAT, GENERATE, RESPONSES) for s in (True, False)}
    chat = report["endpoints"][CHAT, True]
    assert chat["aligned"] and chat["prompt_ids"] and chat["weight_versions"]
    assert (report["samples"], report["supply"]) == (True, True)
    assert all(api["samples"] and api["supply"] for api in report["steered"])
    assert report["logprobs"] == "before_temperature"
    assert "Exact capture is possible." in text
    assert '"return_token_ids": true' in text
    assert "/v1/completions, streamed: unavailable (HTTP 400" in text
    assert 'with_token_flags(body, "vllm", weight_versions=True)' in text


def test_a_vllm_that_loses_tokens_is_not_taken_on_trust(probe):
    report, text = probe(StubEngine(StubReply("abcd", fault="drop")))
    assert (report["engine"], report["exact"]) == ("vllm", False)
    assert "ids were lost" in text
    assert not report["samples"]


def test_a_router_that_drops_the_ids_and_the_render_routes(probe):
    async def router(path, body):
        if path.endswith("/render"):
            return Response(status_code=403)
        return await nameless_stub(path, {**body, "kv_transfer_params": None})

    report, text = probe(Fake(router, owner="vllm"))
    assert (report["samples"], report["supply"]) == (True, False)
    assert "/v1/messages, streamed: samples; no supply (The ids that were sent were not" in text
    assert "--enable-prompt-token-ids" in text


def test_logprobs_that_follow_the_temperature(probe):
    async def tempered(path, body):
        response = await nameless_stub(path, body)
        if "top_logprobs" not in body:
            return response
        reply = json.loads(response.body)
        for rival in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]:
            rival["logprob"] = rival["logprob"] / body["temperature"] - 0.3
        return JSONResponse(reply)

    report, text = probe(Fake(tempered, owner="vllm"))
    assert report["logprobs"] == "after_temperature"
    assert "Logprobs come after temperature." in text


def test_vllms_rust_front_end_behind_a_gateway(probe):
    async def rust(path, body):
        if "return_weight_versions" in body:
            return JSONResponse({"error": {"message": "unknown field"}}, 400)
        return await nameless_stub(path, body)

    report, text = probe(Fake(rust))
    assert report["engine"] == "vllm"
    assert (CHAT, True) in exact(report)
    assert "return_weight_versions" not in text
    assert 'with_token_flags(body, "vllm")' in text


def test_sglang(probe):
    cases = {
        (CHAT, True): "sglang-chat-ids-cumulative",
        (CHAT, False): "sglang-chat-whole-cumulative",
        ("/generate", True): "sglang-generate-utf8-incremental",
    }
    report, text = probe(Fake(recordings(cases)))
    assert (report["engine"], exact(report)) == ("sglang", set(cases))
    assert "return_token_ids" not in report["endpoints"][CHAT, True]["flags"]
    assert "It drops the logprob" in text
    assert report["logprobs"] is None


@pytest.mark.parametrize("has_parser", [True, False])
def test_sglangs_stream_is_judged_on_a_reply_that_ends_by_itself(probe, has_parser):
    async def sglang(path, body):
        """A model that talks on until it meets a stop token."""
        if path != CHAT or not body["stream"]:
            return Response(CASES["sglang-chat-whole-cumulative"].body)
        ends = 6 in body.get("stop_token_ids", ())
        entries = [{"token": "a", "logprob": -1.0}] * (1 if ends and not has_parser else 2)
        choice = {"index": 0, "delta": {"content": "a"}, "logprobs": {"content": entries}}
        chunks = [
            {"choices": [choice | {"finish_reason": "stop" if ends else "length"}]},
            {"choices": [], "sglext": {"input_ids": [1], "output_ids": [[5, 6]]}},
            {"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 2}},
        ]
        head = {"id": "c", "object": "chat.completion.chunk"}
        return Response(
            "".join(f"data: {json.dumps(head | c)}\n\n" for c in chunks) + "data: [DONE]\n\n"
        )

    report, _ = probe(Fake(sglang, owner="sglang"))
    streamed = report["endpoints"][CHAT, True]
    assert (streamed["exact"], streamed["aligned"]) == (True, has_parser)
    assert report["steered"][0]["samples"] is has_parser


def test_llamacpp_is_not_exact_even_when_a_reply_is(probe):
    cases = {
        (CHAT, True): "llamacpp-chat-top-logprobs-length",
        (CHAT, False): "llamacpp-chat-tools-logprobs-json",
        ("/v1/completions", True): "llamacpp-completions-emoji",
        ("/v1/completions", False): "llamacpp-completions-speculative-json",
        ("/completion", True): "llamacpp-native-eos-progress",
        ("/completion", False): "llamacpp-native-emoji-json",
    }
    report, text = probe(Fake(recordings(cases)))
    assert report["engine"] == "llamacpp"
    assert report["endpoints"][CHAT, True]["verdict"] == "exact"
    assert exact(report) == {("/completion", False)}
    assert "Exact capture is not possible on streams" in text


def test_a_server_with_no_ids(probe):
    async def hosted(path, body):
        return await nameless_stub(path, {**body, "return_token_ids": False})

    report, text = probe(Fake(hosted))
    assert (report["engine"], report["exact"]) == (None, False)
    assert "Exact capture is not possible." in text


def test_ids_from_an_unknown_engine_prove_little(probe):
    async def unknown(path, body):
        labelled = {"return_token_ids": False, "return_tokens_as_token_ids": True}
        return await nameless_stub(path, {**body, **labelled})

    report, text = probe(Fake(unknown))
    assert (report["endpoints"][CHAT, True]["verdict"], report["exact"]) == ("exact", False)
    assert "could not be shown" in text


def test_the_requests_are_few_and_tiny_and_carry_the_key_and_the_model(probe, monkeypatch):
    monkeypatch.setenv("STREAMTAP_API_KEY", KEY)
    server = Fake(nameless_stub, owner="vllm")
    _, text = probe(server, "--model", "m")
    assert KEY not in text
    assert len(server.requests) <= 2 * 36
    assert {key for key, _ in server.requests} == {f"Bearer {KEY}"}
    assert {body["model"] for _, body in server.requests if body} == {"m"}
    for body in server.generations:
        limits = body.get("sampling_params", body)
        assert (limits.get("max_tokens") or limits["max_output_tokens"]) <= 8


def test_another_services_key_is_not_sent(probe, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server = Fake(nameless_stub)
    probe(server)
    assert {key for key, _ in server.requests} == {None}


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (JSONResponse({"error": {"message": f"bad\n\x1b[2J {KEY}"}}, 403), "403: bad [2J [key]"),
        (Response(json.dumps({"error": KEY}).replace("/", "\\/"), 400), "HTTP 400: [key]"),
        (Response("x" * 190 + KEY * 99, 502), "HTTP 502"),
        (Response(status_code=401), "refused the key in STREAMTAP_API_KEY"),
        (Response("<html>Welcome</html>"), "not that of an LLM server"),
        (Response(b"x" * (9 << 20)), "over 8 MiB"),
    ],
)
def test_a_failure_is_one_line_without_the_key(failure, monkeypatch, response, cause):
    monkeypatch.setenv("STREAMTAP_API_KEY", KEY)
    with serve(Fake(always(response))) as url:
        message = failure(url)
    assert cause in message
    assert KEY[:4] not in message


def test_a_key_that_cannot_be_sent_is_not_shown(failure, monkeypatch):
    monkeypatch.setenv("STREAMTAP_API_KEY", f"{KEY}\nmore")
    with serve(StubEngine()) as url:
        message = failure(url)
    assert "STREAMTAP_API_KEY holds" in message
    assert KEY not in message


def test_a_missing_key_or_list_of_models(failure, probe):
    with serve(Fake(None, models=Response(status_code=401))) as url:
        assert "set STREAMTAP_API_KEY" in failure(url)
    unlisted = Fake(nameless_stub, models=Response("<html>", 404))
    with serve(unlisted) as url:
        assert "--model" in failure(url)
    assert probe(unlisted, "--model", "mine")[0]["model"] == "mine"


def test_it_talks_to_that_server_alone(failure, probe, monkeypatch):
    bystander = Fake(nameless_stub)
    with serve(bystander) as elsewhere:
        with serve(Fake(None, models=RedirectResponse(f"{elsewhere}/v1/models"))) as url:
            assert "redirects" in failure(url)
        with serve(Fake(always(RedirectResponse(elsewhere + CHAT, 302)))) as url:
            assert "redirects" in failure(url)
        monkeypatch.setenv("http_proxy", elsewhere)
        monkeypatch.setenv("no_proxy", "")
        assert probe(StubEngine())[0]["exact"]
    assert bystander.requests == []


def test_proxies_are_for_other_hosts_only(monkeypatch):
    monkeypatch.setenv("http_proxy", "http://proxy.invalid")
    assert proxies_for("http://engine.invalid")["http"] == "http://proxy.invalid"
    for host in ("localhost", "127.0.0.2", "[::1]", "0.0.0.0"):
        assert proxies_for(f"http://{host}:1") == {}


def test_a_server_that_is_not_listening(failure):
    with socket.socket() as idle:
        idle.bind(("127.0.0.1", 0))
        assert "refused" in failure(f"http://127.0.0.1:{idle.getsockname()[1]}")


def test_a_server_that_stalls_or_only_keeps_alive(failure):
    async def keep_alive():
        while True:
            yield b": keep-alive\n\n"
            await anyio.sleep(0.01)

    stalled = StubEngine(StubReply("abcd", fault="stall"))
    for app in (stalled, Fake(always(StreamingResponse(keep_alive())))):
        with serve(app) as url:
            assert "--timeout" in failure(url, "--timeout", "0.3")


@pytest.mark.parametrize("tail", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_the_url_may_end_in_an_api_path(tail):
    assert base_url(f"https://engine.invalid/team{tail}") == "https://engine.invalid/team"


@pytest.mark.parametrize(
    "form", ["{}", "ftp://{}", "http://{}x", "http://{}/a b", "http://me:pw@{}", "http://{}?key=pw"]
)
def test_a_bad_url_is_refused_before_anything_is_sent(failure, form):
    server = Fake(nameless_stub)
    with serve(server) as url:
        message = failure(form.format(url.removeprefix("http://")))
    assert "the URL must" in message
    assert "pw" not in message
    assert server.requests == []
