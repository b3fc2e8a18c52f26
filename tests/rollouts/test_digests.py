"""Stored digests go on matching, and media are known in every dialect."""

import hashlib
import json
from pathlib import Path

import msgspec
import pytest

import streamtap

FROZEN = json.loads(Path(__file__).with_name("digests-v1.json").read_text())
DATA = "QUJD"
URL = f"data:image/png;base64,{DATA}"
DIGEST = hashlib.sha256(DATA.encode()).hexdigest()[:32]
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}


def digests_of(request):
    return streamtap.Capture(request=request, strict=True).close().conversation


@pytest.mark.parametrize("case", FROZEN)
def test_a_request_has_the_digests_that_the_first_release_gave_it(case):
    now = msgspec.to_builtins(digests_of(case["request"]))
    assert {name: now.get(name) for name in case["digests"]} == case["digests"]


def asking(*parts, role="user"):
    return {"messages": [{"role": role, "content": list(parts)}]}


@pytest.mark.parametrize(
    "body",
    [
        asking({"type": "image_url", "image_url": {"url": URL, "detail": "low"}}),
        asking({"type": "image_url", "image_url": URL}, role="system"),
        asking({"type": "image_url", "image_url": URL}, role="assistant"),
        asking({"type": "input_audio", "input_audio": {"data": DATA, "format": "wav"}}),
        asking({"type": "video_url", "video_url": {"url": URL}}),
        asking({"type": "file", "file": {"file_data": URL}}),
        asking(BLOCK),
        asking(BLOCK | {"type": "document"}),
        asking({"type": "tool_result", "content": [BLOCK]}),
        {
            "input": [
                {
                    "type": "computer_call_output",
                    "output": {"type": "computer_screenshot", "image_url": URL},
                }
            ]
        },
        {
            "input": [
                {
                    "type": "function_call_output",
                    "output": [{"type": "input_image", "image_url": URL}],
                }
            ]
        },
        {"contents": [{"parts": [{"inlineData": {"mimeType": "image/png", "data": DATA}}]}]},
        {"messages": [{"role": "user", "content": "Hi", "images": [DATA]}]},
        {"prompt": "Hi", "images": [DATA]},
        {"input_ids": [1], "image_data": URL},
        {"prompt": {"prompt_string": "Hi", "multimodal_data": [DATA]}},
        {"token_ids": [1], "features": {"mm_hashes": {"image": [DATA]}}},
        {"token_ids": [1], "content_parts": [{"type": "image_url", "url": URL}]},
    ],
)
def test_a_medium_has_one_digest_however_it_is_sent(body):
    assert digests_of(body).media == (DIGEST,)


@pytest.mark.parametrize(
    "body",
    [
        asking({"type": "text", "text": URL}),
        asking({"type": "document", "source": {"type": "text", "data": "Hi"}}),
        {"contents": [{"parts": [{"functionResponse": {"name": "ls", "response": {}}}]}]},
        {"prompt": [1, 2], "image_data": None},
    ],
)
def test_text_is_no_medium(body):
    assert digests_of(body).media == ()


def test_a_uuid_tells_two_images_at_one_address_apart():
    def media(uuid):
        part = {"type": "image_url", "image_url": {"url": "file:///screen.png"}, "uuid": uuid}
        return digests_of({"messages": [{"role": "user", "content": [part]}]}).media

    assert media("1") == media("1") != media("2")
