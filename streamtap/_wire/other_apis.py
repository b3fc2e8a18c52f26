"""What can be told of traffic that no dialect reads, so that it is named and not dropped."""

import re
from typing import Any

# Keys that only a reply has, however they are quoted: as JSON, JSON inside a string, CSV, HTML or a
# printed object. A bare word is not enough, as prose and code say `choices[0]` and `stop_reason`.
_QUOTE = rb"""(?:\\*["']{1,2}|&quot;|\\x22)"""
_TRACE = re.compile(
    rb"""data:\ ?\{ %(q)b
       | (?:choices|candidates) (?:%(q)b:\s*|=) \[\s* (?:\{|[A-Z]\w+\(|$)
       | (?:meta_info|usageMetadata) %(q)b:\s*\{
       | (?:output_ids|response_token_ids) %(q)b:\s*\[
       | (?:finish_reason|finishReason|stop_reason|stopReason|done_reason) %(q)b:\s* %(q)b
       | created_at %(q)b:\s* %(q)b [\d:.TZ+-]{19,40} %(q)b,\s* %(q)b
           (?:message %(q)b:\s*\{ | (?:response|done) %(q)b:)
       | (?:tokens_predicted|eval_count) (?:%(q)b:\s*|=) \d
       | (?:type|object) (?:%(q)b:\s*|=) %(q)b response[."'\\]
       | (?:[Tt]ype|[Oo]bject) %(q)b? (?::\s*|=) %(q)b?
           (?:chat\.completion|text_completion|content_block_|message_start)
       | \b(?:Message\(id=|ChatResponse\(|done=(?:True|False)\ done_reason)
       | ZGF0YTogey | ZXZlbnQ6I | 646174613[aA]207[bB]22  # an event in base64 or hex
       | data%%3A(?:%%20|\+)?%%7B | %%22(?:choices|candidates|stop_reason|done_reason)%%22
    """
    % {b"q": _QUOTE},
    re.VERBOSE,
)

_NO_GENERATION = re.compile(
    r"embed(?!ded)|rerank|/moderations|/guardrail/|count[-_]?tokens|/input_tokens|tokenize\b"
    r"|/render/?$|/responses/compact",
    re.IGNORECASE,
)
_BY_URL = {
    "Bedrock Converse": r"/model/.+/converse(?:-stream)?",
    "Bedrock InvokeModel": r"/model/.+/invoke(?:-with-response-stream)?",
    "Bedrock Agents": r"/agentAliases/.+/text|/retrieveAndGenerate(?:Stream)?",
    "OpenAI Assistants": r"/threads(?:/[^/]+)?/runs(?:/[^/]+/submit_tool_outputs)?",
    "Cohere": r"/v[12]/chat|cohere\.\w+/(?:v1/)?(?:chat|generate)",
    "Gemini Interactions": r"/v1\w*/interactions",
    "Hugging Face TGI": r"/generate_stream",
    "Replicate": r"/v1/(?:models/.+/)?predictions",
    "SageMaker": r"/endpoints/.+/invocations(?:-response-stream)?",
}


def may_hold_a_reply(text: bytes) -> bool:
    """Whether these bytes, which could not be read, show a trace of a model's reply."""
    return _TRACE.search(text) is not None


def is_no_generation(url: str) -> bool:
    """Whether this is a model's API that samples nothing, though its reply may look as if."""
    return _NO_GENERATION.search(re.sub(r"^\w+://[^/]*", "", url)) is not None


def api_at(url: str) -> str | None:
    """The name of the API that a POST to this URL, without its query, asks to generate."""
    return next((api for api, path in _BY_URL.items() if re.search(f"(?:{path})/?$", url)), None)


def api_of(payload: dict[str, Any]) -> str | None:
    """The name of the API of which this is a whole reply or the first event."""
    if ("stopReason" in payload and "output" in payload) or "messageStart" in payload:
        return "Bedrock Converse"
    if payload.keys() >= {"inputTextTokenCount", "results"} or payload.keys() >= {
        "generation",
        "stop_reason",
    }:
        return "Bedrock InvokeModel"
    if isinstance(payload.get("generated_text"), str):
        return "Hugging Face TGI"
    if payload.get("type") == "message-start" or payload.get("event_type") == "stream-start":
        return "Cohere"
    if "finish_reason" in payload and payload.keys() & {"generation_id", "message"}:
        return "Cohere" if str(payload["finish_reason"]).isupper() else None
    return "OpenAI Assistants" if payload.get("object") == "thread.run" else None
