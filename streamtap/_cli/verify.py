"""`streamtap verify LEDGER URL`: have the engine score a ledger's samples."""

import argparse
import json
import math
import os
import random
from collections.abc import Iterator
from contextlib import closing
from typing import Any, get_args

from .._ledger.errors import noting_damage
from .._ledger.reading import as_path
from .._probe.scoring import Engine, Scorer
from .._probe.server import KEY_VARIABLE, Server
from .._training.advice import REASONS
from .._training.auditing import audit
from .._training.batches import parts, rollouts_of
from .._training.selection import Branch, policy_of, select
from .._training.verifying import SKIPS, Assumptions, Verification
from .._view.text import count, visible
from ._common import complain
from ._progress import Progress

_LARGEST_REPLY = 2**30
_WORST_PRINTED = 5
_WHY = REASONS | SKIPS | {"not_recorded": "the server counted them, and never sent their ids"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ledger", metavar="LEDGER", help="a ledger's folder or .db file")
    add("url", metavar="URL", help=f"a vLLM or SGLang server; a key goes in ${KEY_VARIABLE}")
    add("--json", action="store_true", help="print the figures as JSON")
    add(
        "--tolerance",
        type=_positive,
        metavar="GAP",
        help="exit with 1 if a gap is larger (default: what the run's noise explains)",
    )
    add(
        "--share",
        type=_share,
        default=1.0,
        help="score this random share of the samples, such as 0.1",
    )
    add("--seed", type=int, help="choose the same share again")
    add(
        "--model",
        action="append",
        metavar="NAME",
        help="the ledger's name for the server's model, if they differ",
    )
    add(
        "--weight-version", metavar="VERSION", help="the server's weights, if it does not name them"
    )
    add(
        "--raw-logprobs",
        action="store_true",
        help="the recorded logprobs are from before temperature and filters, as is vLLM's default",
    )
    add("--engine", choices=get_args(Engine), help="if it cannot be told from the server")
    add(
        "--timeout",
        type=_positive,
        default=600.0,
        metavar="SECONDS",
        help="for each sample (default: 600)",
    )


def run(args: argparse.Namespace) -> int:
    key = os.environ.get(KEY_VARIABLE, "")
    server = Server(args.url, api_key=key, timeout=args.timeout, max_body=_LARGEST_REPLY)
    summary = audit(args.ledger, include_raw_logprobs=True)
    several_versions = len(summary.weight_versions) > 1
    assumed = Assumptions(
        args.tolerance, args.model or (), args.raw_logprobs, args.weight_version, several_versions
    )
    scorer = Scorer(server, args.engine)
    found = Verification(scorer, assumed)
    size = math.ceil(args.share * summary.samples)
    chosen = set(random.Random(args.seed).sample(range(summary.samples), size))
    with closing(Progress(size, shares_terminal=False, samples=True)) as progress:
        for number, branch in enumerate(_branches(args.ledger)):
            if number in chosen or args.share == 1:
                found.add(branch)
                progress.advance(1)
            else:
                found.skipped["not_chosen"] += sum(branch.sample.loss_mask)
    found.finish()
    found.skipped.update(summary.left_out_tokens)
    if args.json:
        print(json.dumps(_figures(found) | {"engine": scorer.engine}))
    else:
        print("\n".join(map(visible, _lines(found, is_fixed=args.tolerance is not None))))
    for message in summary.damage:
        complain(message)
    if found.refusal:
        complain(f"the server would not score a sample: {found.refusal}")
    if not found.gaps.tokens:
        hint = ". Name the engine itself, and not a gateway" if found.refusal else ""
        complain(f"no token could be compared{hint}")
    elif not found.agrees:
        complain(f"the largest gap is past the tolerance of {found.tolerance:.3g}")
    return 0 if found.passed else 1


def _branches(ledger: str) -> Iterator[Branch]:
    with noting_damage():  # the audit has it already
        for part in parts(as_path(ledger)):
            for rollout in rollouts_of([part], display=False):
                yield from select(rollout, policy_of(include_raw_logprobs=True)).branches


def _figures(found: Verification) -> dict[str, Any]:
    return {
        "tokens": found.gaps.tokens,
        "largest_gap": found.gaps.largest,
        "mean_gap": found.gaps.mean,
        "noise": found.noise.typical_gap(),
        "tolerance": found.tolerance,
        "worst": [gap._asdict() for gap in found.gaps.worst],
        "skipped": dict((+found.skipped).most_common()),
        "weight_version": found.weight_version,
        "unversioned_tokens": found.gaps.unversioned_tokens,
    }


def _noise(found: Verification, *, is_fixed: bool) -> str:
    typical, objection = found.noise.typical_gap(), found.noise.objection()
    if objection is not None and not is_fixed:
        return f"The tolerance is {found.tolerance:.3g}, as {objection}."
    measured = (
        ""
        if typical is None
        else f"The noise is {typical:.2g}: the median gap of uncertain tokens. "
    )
    return f"{measured}The tolerance is {found.tolerance:.3g}."


def _lines(found: Verification, *, is_fixed: bool) -> Iterator[str]:
    weights = f" under weights {found.weight_version}" if found.weight_version else ""
    yield f"Compared {count(found.gaps.tokens, 'token')}{weights}."
    if found.gaps.tokens:
        yield f"Largest gap {found.gaps.largest:.2g}, mean gap {found.gaps.mean:.2g}."
        yield _noise(found, is_fixed=is_fixed)
    if worst := [it for it in found.gaps.worst[:_WORST_PRINTED] if it.gap]:
        yield ""
        yield f"{'gap':>9} {'recorded':>10} {'scored':>10} {'id':>7}  where"
    for it in worst:
        where = f"call {it.call}, choice {it.choice}, token {it.position}"
        yield f"{it.gap:>9.2g} {it.recorded:>10.4f} {it.scored:>10.4f} {it.id:>7}  {where}"
    if found.gaps.unversioned_tokens or +found.skipped:
        yield ""
    if found.gaps.unversioned_tokens:
        tokens = count(found.gaps.unversioned_tokens, "token")
        yield f"For {tokens}, nothing shows that the weights are still the same."
    for reason, tokens_skipped in (+found.skipped).most_common():
        why = _WHY.get(reason, "they are not trained on")
        yield f"Skipped {count(tokens_skipped, 'token')} as {reason}: {why}."


def _positive(text: str) -> float:
    try:
        if 0 < (number := float(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")


def _share(text: str) -> float:
    if (share := _positive(text)) > 1:
        raise argparse.ArgumentTypeError(
            f"expected a share of at most 1, such as 0.1, not {text!r}"
        )
    return share
