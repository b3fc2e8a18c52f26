"""Decides whether a request may be sent with its parent's very ids, and puts those together.

The result is always the parent's prompt, all that it sampled, and then ids that the engine itself
rendered. No sampled id is removed or changed. Any doubt raises `NoSupply`, and the rollout then
forks just as it would without `supply`.
"""

from collections.abc import Sequence

from .._calls.call import SampledChoice
from .._core.packed import TokenIds
from .._core.record import Record
from .._rollouts.prefix import Match
from .._wire.finish_reasons import AT_LIMIT, CLOSED
from .._wire.request import Request
from .endpoints import CHAT, MESSAGES, RESPONSES
from .needs import FindPrefix, Json, Steps
from .prompt_ids import prompt_ids_field
from .rendering import Renderer
from .settings import limit_of
from .splice import NoSupply, find_seam
from .texts import texts_of
from .variants import Variants

SUPPLIED, IGNORED = "supplied", "ignored"
TAKES_IDS = {("vllm", CHAT), ("vllm", MESSAGES), ("vllm", RESPONSES), ("sglang", CHAT)}

# Where no parser has taken these blocks out of the text, an open one shows a cut inside it.
_BLOCKS = (
    ("<think>", "</think>", "cut_in_reasoning"),
    ("[THINK]", "[/THINK]", "cut_in_reasoning"),
    ("<tool_call>", "</tool_call>", "cut_in_tool_call"),
)
_GENERATION_PROMPT_IDS = 8  # enough to hold a `<think>` that the template opened


def has_media(request: Request) -> bool:
    """An engine makes placeholders of these, so ids cannot stand for them."""
    return request.conversation is not None and bool(request.conversation.digests.media)


def spliced_prompt(read: Request, renderer: Renderer, *, same_text: bool) -> Steps[TokenIds]:
    """The prompt ids for a request that continues a recorded call."""
    request = dict(read.body or {})
    _check_request(request)
    if has_media(read):
        raise NoSupply("media")
    match: Match | None = yield FindPrefix(read, renderer.endpoint == MESSAGES)
    if match is None:
        raise NoSupply("lookup_failed")
    prefix, parent = match.prefix, match.sampled
    if prefix.token_ids is None or parent is None or read.conversation is None:
        raise NoSupply(prefix.reason)
    if not prefix.new_items:
        raise NoSupply("no_new_items")
    if read.conversation.transcript.prefill is not None:
        raise NoSupply("new_assistant_turn")
    _check_ending(parent)

    ids = prefix.token_ids
    prompt, sampled = ids[: prefix.prompt_length], ids[prefix.prompt_length :]
    variants = Variants(request, read.conversation.transcript)
    ids += yield from _rest(request, renderer, variants, match, prompt, sampled)
    yield from _check_length(request, renderer, ids)
    if same_text:
        yield from _check_text(request, renderer, ids)
    return ids


def _check_request(request: Json) -> None:
    if prompt_ids_field(request):
        raise NoSupply("own_prompt_ids")
    if request.get("previous_response_id"):
        raise NoSupply("history_on_server")
    if request.get("echo"):
        raise NoSupply("echo")
    if request.get("truncate_prompt_tokens") or request.get("truncation") == "auto":
        raise NoSupply("truncation")
    if request.get("chat_template"):
        raise NoSupply("own_template")
    if request.get("continue_final_message") or request.get("add_generation_prompt") is False:
        raise NoSupply("continues_message")


def _check_ending(parent: SampledChoice) -> None:
    choice = parent.choice
    if parent.aborted or choice.finish_reason not in CLOSED | AT_LIMIT or not choice.token_ids:
        raise NoSupply("parent_aborted")
    if choice.finish_reason in AT_LIMIT:
        if choice.tool_calls:
            raise NoSupply("cut_in_tool_call")
        if choice.reasoning and not choice.text:
            raise NoSupply("cut_in_reasoning")
        _check_blocks(choice.text)


def _check_blocks(text: str) -> None:
    for opening, closing, reason in _BLOCKS:
        if text.rfind(opening) > text.rfind(closing):
            raise NoSupply(reason)


def _rest(
    request: Json,
    renderer: Renderer,
    variants: Variants,
    match: Match,
    prompt: TokenIds,
    sampled: TokenIds,
) -> Steps[list[int]]:
    """The ids that come after the sampled ones."""
    parent = match.sampled
    assert parent is not None
    choice, is_rendering = parent.choice, _is_rendering_of_history(parent.record)
    cut = choice.finish_reason in AT_LIMIT
    # The last id may not be one that ends a turn, and yet be in the seam, like ChatML's `user`: the
    # caller chose it as a stop token, or Responses has said `completed` of an abort.
    chosen = sampled[-1] in (request.get("stop_token_ids") or ())
    doubted = (chosen or parent.record.dialect == RESPONSES) and not choice.tool_calls
    wanted = {"plain": variants.plain(), "marked": variants.marked()}
    wanted["earlier"] = variants.parent_request() if is_rendering else variants.first_request()
    if cut or doubted:
        wanted["other_ending"] = variants.other_ending()
    if match.call_ids_changed:
        wanted["other_call_ids"] = variants.other_call_ids()
    renderings = yield from renderer.render(request, list(wanted.values()))
    if renderings is None:
        raise NoSupply("render_unavailable" if renderer.lacks_route else "render_failed")
    real, rendered = renderings[0], dict(zip(wanted, renderings[1:], strict=True))

    if rendered.get("other_call_ids", real).text != real.text:
        # This template prints them, so the new results would answer calls that were never made.
        raise NoSupply("call_ids_changed")
    earlier = rendered["earlier"]
    if not is_rendering:
        # Its prompt still has to open as this one does. Otherwise something that digests do not
        # show has changed, such as the server's template or the date in it.
        opening = real.shared_start(earlier)
        if len(prompt) < opening or not real.starts_with(prompt[:opening]):
            raise NoSupply("template_changed")
    elif not earlier.are(prompt):
        # The same request gave the parent other ids, so this is not how the engine generates.
        raise NoSupply("calibration_failed")
    plain = rendered["plain"].tolist()
    seam = find_seam(real.last(len(plain)), plain, rendered["marked"].tolist())
    if not (cut or doubted):
        return seam.after(sampled[-1])
    rest = seam.after_text(plain, rendered["other_ending"].tolist())
    # SGLang says `length` even if the last token that fitted was the end token.
    if sampled[-1] == rest[0] and not choice.text[-1:].isspace():
        return rest[1:]
    if not cut:
        raise NoSupply("closer_missing")
    yield from _check_cut(request, renderer, prompt, sampled, choice.text)
    return rest


def _is_rendering_of_history(parent: Record) -> bool:
    """Whether its prompt is what the engine makes of all that comes before the echoed turn.

    Not if it was supplied. Nor if its request held the start of that turn: after a stream that
    broke off, Codex keeps what it got, and asks again.
    """
    began_the_turn = parent.conversation is not None and parent.conversation.prefill is not None
    return parent.supply != SUPPLIED and not began_the_turn


def _check_cut(
    request: Json, renderer: Renderer, prompt: TokenIds, sampled: TokenIds, shown: str
) -> Steps[None]:
    """A parser holds back the start of a tool call, so only the ids show a cut made there."""
    opening = prompt[-_GENERATION_PROMPT_IDS:]
    texts = yield from _texts(request, renderer, opening, sampled)
    if texts is None:
        # With no tools there is nothing to hold back, and what the parsers gave has been checked.
        if request.get("tools"):
            raise NoSupply("render_failed")
        return
    _check_blocks("".join(texts))
    said, seen = _legible(texts[1]), _legible(shown)
    # The ends alone are compared: reasoning comes first, and special tokens are never shown.
    if not said.endswith(seen[-4:]) or (said and not seen):
        raise NoSupply("cut_in_tool_call" if seen else "cut_in_reasoning")


def _texts(request: Json, renderer: Renderer, *runs: Sequence[int]) -> Steps[list[str] | None]:
    return texts_of(runs, renderer.engine, renderer.known.root, request.get("model"))


def _legible(text: str) -> str:
    """Without white space, and without the remains of a character that was cut in two."""
    return "".join(text.replace("\ufffd", "").split())


def _check_length(request: Json, renderer: Renderer, ids: TokenIds) -> Steps[None]:
    """Reasoning that is kept takes room from the reply, which may then be cut where it would not.

    `max_tokens` is only a cap, and agents set it near the context length. So the reply has to keep
    half of the room that the engine's own prompt would leave it, and no more than it may use.
    """
    context = yield from renderer.known.context_length(request.get("model"))
    if context is None or renderer.own is None:
        return
    room, room_without = context - len(ids), context - renderer.own.ids.count
    needed = min(limit_of(request, renderer.endpoint) or context, room_without // 2)
    if room < max(needed, 2):
        raise NoSupply("too_long")


def _check_text(request: Json, renderer: Renderer, ids: TokenIds) -> Steps[None]:
    assert renderer.own is not None
    if not renderer.own.ids.are(ids):
        texts = yield from _texts(request, renderer, ids, renderer.own.ids.tolist())
        if texts is None:
            raise NoSupply("render_failed")
        if texts[0] != texts[1]:
            raise NoSupply("text_differs")
