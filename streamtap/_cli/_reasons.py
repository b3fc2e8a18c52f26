"""Why choices are not trained on, in words."""

from collections.abc import Iterator

from .._training.summary import Summary
from .._view.text import count
from ._common import NO_IDS

_WHY = {
    "incomplete_rollout": "a call of their rollout was lost; see export --include-incomplete",
    "aborted": "they were stopped from outside; see export --include-aborted",
    "unverified": "the server sent no count; see export --include-unverified",
    "partial": "ids are missing",
    "conflict": "their ids are contradicted",
    "absent": NO_IDS,
    "misaligned": "their logprobs are missing, or do not pair with the ids",
    "prompt_missing": "the server sent no prompt ids",
    "prompt_miscounted": "their prompt ids disagree with the server's count",
    "not_served": "the proxy did not pass them on",
    "empty": "nothing was sampled",
}


def left_out(summary: Summary) -> Iterator[str]:
    for reason, choices in summary.left_out.items():
        tokens = count(summary.left_out_tokens.get(reason, 0), "token")
        yield f"{count(choices, 'choice')} ({tokens}) as {reason}: {_WHY[reason]}."
