"""One question on each API, and what an agent makes of the reply."""

import json

import streamtap
from streamtap.testing import StubEngine

from .engine import ASK, CHAT

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
QUESTIONS = {
    CHAT: ASK,
    MESSAGES: ASK | {"max_tokens": 500},
    RESPONSES: {"model": "stub", "input": ASK["messages"], "store": False},
}


def payloads_of(reply):
    lines = (line.removeprefix("data: ") for line in reply.text.splitlines())
    return [json.loads(line) for line in lines if line.startswith("{")]


def has_failed(reply):
    return reply.status_code != 200 or any(each.get("error") for each in payloads_of(reply))


def heard(reply):
    """The reasoning and the text."""
    said = {"reasoning": "", "text": ""}
    for payload in payloads_of(reply):
        parts = [
            choice.get("delta") or choice.get("message") or {}
            for choice in payload.get("choices", ())
        ]
        if payload.get("type") == "message":
            parts = payload["content"]
        elif payload.get("type") == "content_block_delta":
            parts = [payload["delta"]]
        elif str(payload.get("type")).endswith("_text.delta"):
            parts = [{"reasoning" if "reasoning" in payload["type"] else "text": payload["delta"]}]
        for item in payload.get("output", ()):
            name = "reasoning" if item["type"] == "reasoning" else "text"
            parts += [{name: part["text"]} for part in item.get("content", ())]
        for part in parts:
            said["reasoning"] += part.get("reasoning") or part.get("thinking") or ""
            said["text"] += part.get("content") or part.get("text") or ""
    return said["reasoning"], said["text"]


def trained(records):
    """The trained text of each sample."""
    rows = streamtap.rows(streamtap.rollouts(records))
    kept = (zip(row["token_ids"], row["loss_mask"], strict=True) for row in rows)
    return [StubEngine.decode(id for id, on in pairs if on) for pairs in kept]
