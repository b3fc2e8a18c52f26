"""Has vLLM or SGLang turn ids into text."""

from collections.abc import Iterable, Sequence
from typing import Any

from .._core.json import dumps
from .needs import Fetch, Json, SideRequest, Steps, fields_of


def texts_of(
    runs: Iterable[Sequence[int]], engine: str, root: str, model: object
) -> Steps[list[str] | None]:
    """The text of each run of ids, special tokens included, or `None` if any fails."""
    fields: Json = {"model": model} if model else {}
    if engine == "sglang":
        fields["skip_special_tokens"] = False
    bodies = (dumps({**fields, "tokens": list(run)}) for run in runs)
    replies = yield Fetch(tuple(SideRequest("POST", f"{root}/detokenize", body) for body in bodies))
    key = "text" if engine == "sglang" else "prompt"
    texts: list[Any] = [fields_of(reply).get(key) for reply in replies]
    return texts if all(isinstance(text, str) for text in texts) else None
