import base64
import gzip
import json

import brotli
import pytest
import yaml

import streamtap
from tests.wire import DONE, chat, sse

from .forms import FORMS, Trickle

URL = "http://127.0.0.1/v1/chat/completions?key=secret"
REQUEST = {"messages": [{"role": "user", "content": "é {"}], "temperature": 0.5}
BODY = sse(*chat(1, 2)) + DONE


def entry(content, url=URL, method="POST", status=200, headers=()):
    request = {"method": method, "url": url, "postData": {"text": json.dumps(REQUEST)}}
    return {
        "request": request,
        "response": {"status": status, "content": content, "headers": headers},
    }


def har(*entries, indent=2):
    return json.dumps({"log": {"version": "1.2", "entries": entries}}, indent=indent).encode()


def interaction(body, **request):
    request = {"method": "post", "uri": URL, **(request or {"body": json.dumps(REQUEST)})}
    return {"request": request, "response": {"status": {"code": 200}, "body": body}}


def encoded(data):
    return {"text": base64.b64encode(data).decode(), "encoding": "base64"}


def assert_exact(log, count=1):
    records = list(streamtap.replay(log, request={"temperature": 2}))
    found = [(r.choices[0].token_ids, r.choices[0].verdict, r.sampling) for r in records]
    assert found == [([1, 2], "exact", {"temperature": 0.5})] * count
    assert "secret" not in repr(records)


PLAIN = entry({"text": BODY.decode()})


@pytest.mark.parametrize(
    "one",
    [
        PLAIN,
        entry(encoded(BODY)),
        entry(encoded(gzip.compress(BODY))),
        entry(
            encoded(brotli.compress(BODY)), headers=[{"name": "Content-Encoding", "value": "br"}]
        ),
        entry({"text": BODY.decode()}, headers=[{"name": "content-encoding", "value": "gzip"}]),
        entry({"text": BODY.decode()}, url="http://127.0.0.1/gateway/ask"),
    ],
)
def test_har_bodies_come_with_their_requests_and_other_traffic_is_skipped(one):
    page, embedding = entry({"text": "<html>"}, "/", "GET"), entry({"text": "{}"}, "/v1/embeddings")
    assert_exact(har(page, one, embedding, entry({}, method="OPTIONS")))


@pytest.mark.parametrize("form", ["crlf", "bom", "powershell", "gzip", "title"])
def test_a_har_saved_again(form):
    for indent in (None, 2):
        assert_exact(Trickle(FORMS[form](har(PLAIN, PLAIN, indent=indent)), 7), 2)


def test_an_http_error_and_an_unsaved_body_are_records():
    failed, empty = streamtap.replay(har(entry({"text": "busy"}, status=503), entry({})))
    assert (failed.status, failed.http_status) == ("error", 503)
    assert "body is empty" in empty.findings[-1].message


def test_a_damaged_entry_costs_no_other():
    damaged = har(PLAIN, entry({"text": "%", "encoding": "base64"}), PLAIN, PLAIN)
    with pytest.warns(UserWarning, match=r"line \d+: an exchange is unreadable") as warned:
        assert_exact(damaged.replace(b'"status": 200', b'"status": ?', 1), 2)
    assert len(warned) == 2


def test_a_cut_har_gives_its_whole_entries_first():
    records = streamtap.replay(har(PLAIN, PLAIN)[:-200])
    assert next(records).choices[0].verdict == "exact"
    with pytest.raises(streamtap.Error, match="cut or damaged"):
        next(records)


def test_an_archive_with_no_call_to_a_model_says_so():
    with pytest.raises(streamtap.Error, match="no exchange is a call to a model"):
        list(streamtap.replay(har(entry({}, "/", "GET"))))


@pytest.mark.parametrize("dump", [yaml.dump, json.dumps])
@pytest.mark.parametrize("key", ["interactions", "http_interactions"])
@pytest.mark.parametrize(
    "one",
    [
        interaction({"string": BODY.decode()}),
        interaction({"string": BODY.decode()}, parsed_body=REQUEST),
        interaction({"base64_string": base64.encodebytes(BODY).decode()}),
    ],
)
def test_cassettes(dump, key, one):
    # The same object twice, which YAML writes as an alias.
    assert_exact(dump({key: [one, one], "version": 1}).encode(), 2)


@pytest.mark.parametrize("form", ["crlf", "cr", "bom", "powershell"])
def test_a_cassette_saved_again(form):
    one = interaction({"string": BODY.decode()})
    one["response"]["status"]["code"] = "200"
    assert_exact(saved := FORMS[form](yaml.dump({"interactions": [one]}).encode()))
    assert next(streamtap.replay(saved)).http_status == 200


def test_a_cassettes_binary_bodies_and_damaged_items():
    one = yaml.dump([interaction({"string": gzip.compress(BODY)})])
    deep = "- " + "[" * 300_000 + "\n"
    cassette = "---\ninteractions:\n" + one + "- request: {\n" + deep + one.replace("!!bin", "!bin")
    with pytest.warns(UserWarning, match="not valid YAML") as warned:
        assert_exact(cassette.encode(), 2)
    assert len(warned) == 2


def call(url, reply, method="POST"):
    return entry({"text": reply if isinstance(reply, str) else json.dumps(reply)}, url, method)


def test_calls_to_other_apis_are_counted_by_name_in_one_line():
    others = [
        *[call("https://h/model/m/converse", {"output": {}, "stopReason": "end_turn"})] * 2,
        entry(encoded(b"\0\0\0\x76:event-type"), "https://h/model/m/converse-stream"),
        call("https://api.cohere.ai/v1/generate", {"generations": [{"text": "a"}]}),
        call("https://h/v1/threads/t/runs?x=1", {"object": "thread.run"}),
    ]
    with pytest.warns(streamtap.LogWarning) as warned:
        assert_exact(har(*others, PLAIN, call("https://h/model/m/invoke", BODY.decode())), 2)
    (said,) = (str(warning.message) for warning in warned)
    assert "3 calls to Bedrock Converse, 1 call to Cohere, 1 call to OpenAI Assistants were" in said
    with pytest.warns(streamtap.LogWarning), pytest.raises(streamtap.Error, match="Bedrock"):
        list(streamtap.replay(har(*others)))


@pytest.mark.filterwarnings("error")
def test_what_is_no_generation_gives_no_record():
    item = {"type": "message", "content": [{"type": "output_text", "text": "a"}]}
    others = [
        call("/guardrail/g/version/1/apply", {"output": [{"text": "No"}], "usage": {}}),
        call("/v1/responses/compact", {"output": [item], "usage": {}}),
        call("/model/amazon.titan-embed-text/invoke", {"embedding": [0.5]}),
        call("/v1/threads/t/messages", {"object": "thread.message"}),
        call("/jobs", {"output": [], "status": "queued"}),
        call("/docs", "<pre>" + BODY.decode(), "GET"),
    ]
    assert_exact(har(*others, PLAIN))


def test_an_entry_that_may_hold_a_reply_is_not_skipped_in_silence():
    wrapped = call("/gateway", {"result": chat(1)[1]})
    socket = entry({}, "wss://h/v1/realtime", "GET", 101)
    socket["_webSocketMessages"] = [{"data": '{"type": "response.done"}'}]
    with pytest.warns(streamtap.LogWarning, match="may hold a reply") as warned:
        assert_exact(har(wrapped, socket, PLAIN))
    assert len(warned) == 2


def response(status, text=None, id="r1"):
    output = [{"type": "message", "content": [{"type": "output_text", "text": text}]}]
    return {"id": id, "object": "response", "status": status, "output": output * bool(text)}


@pytest.mark.filterwarnings("error")
def test_a_background_call_gets_its_reply_once_and_keeps_its_place():
    log = har(
        *(call("/v1/responses", response("queued", id=id)) for id in ("r1", "r2", "r3")),
        call("/v1/responses/r1", response("in_progress"), "GET"),
        PLAIN,
        call("/v1/responses/r2/cancel", response("cancelled", id="r2")),
        *[call("/v1/responses/r1", response("completed", "Tea"), "GET")] * 2,
    )
    first, cancelled, unanswered, plain = streamtap.replay(log)
    assert (first.status, first.choices[0].text) == ("complete", "Tea")
    assert first.sampling == {"temperature": 0.5}
    assert cancelled.choices[0].finish_reason == "cancelled"
    assert (unanswered.status, plain.dialect) == ("truncated", "openai.chat")


def test_a_background_stream_is_resumed_and_a_stray_reply_is_named():
    events = [
        {"type": "response.created", "response": response("queued")},
        *({"type": "response.output_text.delta", "output_index": 0, "delta": t} for t in "Tea"),
        {"type": "response.completed", "response": response("completed", "Tea")},
    ]
    events = [event | {"sequence_number": at} for at, event in enumerate(events)]
    log = har(
        call("/v1/responses", sse(*events[:3]).decode()[:-9]),
        call("/v1/responses/r1?stream=true&starting_after=1", sse(*events[2:]).decode(), "GET"),
        call("/v1/responses/r9", response("completed", "Other", "r9"), "GET"),
    )
    with pytest.warns(streamtap.LogWarning, match="its call is not in the file"):
        (record,) = streamtap.replay(log)
    assert (record.status, record.choices[0].text, record.findings) == ("complete", "Tea", ())


@pytest.mark.parametrize("dump", [yaml.dump, json.dumps])
@pytest.mark.parametrize(
    "asked", [REQUEST, {"text": "Hi", "temperature": 0.5}, {"string": REQUEST}]
)
def test_a_request_saved_as_a_mapping(dump, asked):
    one = interaction({"string": BODY.decode()})
    one["request"]["body"] = asked
    assert_exact(dump({"interactions": [one]}).encode())


def test_a_request_that_expands_too_far_does_not_cost_its_response():
    one = entry({"text": BODY.decode()})
    one["request"]["postData"] = encoded(gzip.compress(b"[" + b"{}," * 2**20))
    (record,) = streamtap.replay(har(one))
    assert record.choices[0].verdict == "exact" and "expands" in record.findings[0].message


WIDE = f"- a: &a {'x' * 100_000}\n  b: [{','.join(['*a'] * 2500)}]\n"
DEEP = "- a0: &a0 []\n" + "".join(f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
MANY = f"- &a {{request: {{method: GET, x: {'x' * 100_000}}}}}\n" + "- *a\n" * 2500


@pytest.mark.parametrize("items", [WIDE, DEEP, MANY], ids=["wide", "deep", "many"])
def test_aliases_are_bounded(items):
    one = yaml.dump([interaction({"string": BODY.decode()})])
    with pytest.warns(streamtap.LogWarning, match="aliases expand"):
        assert_exact(f"interactions:\n{items}{one}".encode())


def test_a_cassettes_merge_keys_and_tags():
    one = yaml.dump([interaction({"string": BODY.decode()})]).replace("- ", "- &a\n  ", 1)
    assert_exact(f"interactions:\n{one}- <<: *a\n  at: !ruby/time {{t: !x 1}}\n".encode(), 2)


def test_joined_cassettes_may_use_one_anchor_twice():
    one = yaml.dump([interaction({"string": BODY.decode()})]).replace("- ", "- &id001\n  ", 1)
    assert_exact(f"interactions:\n{one}- *id001\nversion: 1\n".encode() * 2, 4)


@pytest.mark.parametrize("item", ["&a [*a]", "[" * 5000 + "]" * 5000], ids=["endless", "deep"])
def test_an_item_without_a_bottom_costs_no_other(item):
    one = yaml.dump([interaction({"string": BODY.decode()})])
    with pytest.warns(streamtap.LogWarning, match="not valid YAML"):
        assert_exact(f"interactions:\n- {item}\n{one}".encode())
