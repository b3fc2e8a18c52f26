"""Digests of the images, sounds and files in a request.

An engine turns every image of one size into the same placeholder ids. So two prompts with equal
ids are the same context only if their media are equal too.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256
from typing import Any

from .hashing import framed, utf8

_DIGITS = 32
_MEDIA_WORDS = re.compile("image|audio|video|screenshot|embeds|file$|inline_?[dD]ata|file_?[dD]ata")
# Where the dialects put a medium's bytes or address, and the objects that they wrap it in.
_SOURCES = (
    *("url", "data", "file_data", "file_url", "fileUri", "file_uri", "file_id", "source", "file"),
    *("image_url", "audio_url", "video_url", "input_audio", "image", "audio", "video"),
    *("inlineData", "inline_data", "fileData"),
)
_CONTAINERS = ("content", "parts", "output", "source", "functionResponse", "function_response")
# Requests with a text or token prompt have their media beside it.
_BESIDE_PROMPT = ("image_data", "audio_data", "video_data", "images", "multimodal_data")
_BY_MODALITY = ("multi_modal_data", "mm_hashes")


def media_in(parts: Iterable[Any]) -> Iterator[str]:
    """The digests of those parts of a conversation that are media, or that hold some."""
    for part in parts:
        if isinstance(part, list | tuple):
            yield from media_in(part)
        elif isinstance(part, Mapping) and _is_medium(part):
            yield _digest(part)
        elif isinstance(part, Mapping):
            yield from media_in(map(part.get, _CONTAINERS))


def media_beside_prompt(request: Mapping[str, Any]) -> Iterator[str]:
    """The digests of the media of a request that is not a conversation."""
    prompt = request.get("prompt")
    prompts = prompt if isinstance(prompt, list) and not _is_ids(prompt) else [prompt]
    for section in (request, request.get("features"), *prompts):
        if isinstance(section, Mapping):
            for name in _BESIDE_PROMPT:
                yield from map(_digest, _flat(section.get(name)))
            for name in _BY_MODALITY:
                if isinstance(lists := section.get(name), Mapping):
                    yield from map(_digest, _flat(list(lists.values())))
    yield from media_in([request.get("content_parts")])


def media_by_prompt(request: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """For SGLang's batch of prompts, the media of each. Empty for any other request."""
    batch = request.get("text") or request.get("input_ids")
    if not isinstance(batch, list) or _is_ids(batch):
        return []
    media: list[tuple[str, ...]] = [()] * len(batch)
    for name in _BESIDE_PROMPT:
        given = request.get(name)
        each = (
            given if isinstance(given, list) and len(given) == len(batch) else [given] * len(batch)
        )
        media = [(*old, *map(_digest, _flat(new))) for old, new in zip(media, each, strict=True)]
    return media


def _is_medium(part: Mapping[str, Any]) -> bool:
    kind, source = part.get("type"), part.get("source")
    if kind == "document" and isinstance(source, Mapping):
        return source.get("type") not in ("text", "content")
    names = [kind] if isinstance(kind, str) else [n for n in part if isinstance(n, str) and part[n]]
    return any(_MEDIA_WORDS.search(name) for name in names)


def _digest(medium: Any) -> str:
    """Of its base64 text or its address, so that it is the same in every dialect."""
    source = medium
    while isinstance(source, Mapping):
        source = next((source[name] for name in _SOURCES if source.get(name)), None)
    if not isinstance(source, str):
        return sha256(framed(medium)).hexdigest()[:_DIGITS]
    payload = source.partition(",")[2] if source.startswith("data:") else source
    if payload is source and isinstance(medium, Mapping) and (name := medium.get("uuid")):
        payload += f" {name}"  # vLLM's name for a medium tells two at one address apart
    return sha256(utf8(payload)).hexdigest()[:_DIGITS]


def _flat(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _flat(item)
    elif value is not None:
        yield value


def _is_ids(values: list[Any]) -> bool:
    return bool(values) and isinstance(values[0], int) and isinstance(values[-1], int)
