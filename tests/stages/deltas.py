"""Runs the merger and the reconciler on deltas that no dialect has made."""

from streamtap.stages import (
    DeltaMerger,
    End,
    Snapshot,
    Step,
    TokenLogprob,
    TokenReconciler,
)


def record_of(*deltas, ended=True, **options):
    merger, reconciler = DeltaMerger(), TokenReconciler(**options)
    replies = [reply for delta in (*deltas, *[End()] * ended) for reply in merger.feed(delta)]
    (reply,) = replies + merger.close()
    (record,) = reconciler.feed(reply) + reconciler.close()
    return record


def tokens(*ids, choice=0):
    """Each id with the logprob that is minus itself."""
    return Step(choice, token_ids=list(ids), logprobs=[TokenLogprob("t", -id) for id in ids])


def scores(*logprobs, choice=0):
    return Step(choice, logprobs=[TokenLogprob(logprob=value) for value in logprobs])


def finish(choice=0):
    return Snapshot("finish_reason", "stop", choice)


def found(record):
    """Each finding without its remedy: code, choice, start, end, and what happened."""
    return [(f.code, f.choice, f.start, f.end, f.message.split(". ")[0]) for f in record.findings]


def verdicts(record):
    return [choice.verdict for choice in record.choices]
