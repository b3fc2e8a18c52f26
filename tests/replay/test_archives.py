import base64
import gzip
import json

import brotli
import pytest
import yaml

import streamtap
from tests.wire import DONE, chat, sse

from .forms import FORMS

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
def test_a_har_saved_again(form, monkeypatch):
    monkeypatch.setattr("streamtap._replay.decoding.CHUNK_BYTES", 7)
    for indent in (None, 2):
        assert_exact(FORMS[form](har(PLAIN, PLAIN, indent=indent)), 2)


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
