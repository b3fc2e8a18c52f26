"""Records with any prompt and completion, made by capturing a small stream."""

from tests.corpus import capture
from tests.wire import DONE, chunk, sse, usage


def record(
    prompt, ids, *, text="", finish="stop", count=None, request=None, version=None, **labels
):
    """Each token's logprob is minus its id over 8."""
    spans = version and [{"version": version, "start": 0, "end": len(ids)}]
    reply = chunk(*ids, text=text, finish=finish, weight_versions=spans)
    counts = usage(len(ids) if count is None else count, len(prompt))
    body = sse(reply | {"prompt_token_ids": list(prompt)}, counts) + DONE
    return capture(body, request=request, labels=labels)


def chain(turns, *, start=1, step=3, **labels):
    """Calls that each extend the one before, by `step` prompt ids and two sampled ones."""
    prompt = []
    for turn in range(turns):
        prompt = [*prompt, *range(start, start + step)]
        yield record(prompt, [100 + turn, 2], **labels)
        prompt = [*prompt, 100 + turn, 2]
