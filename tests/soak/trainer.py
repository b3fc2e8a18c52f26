"""`python -m tests.soak.trainer LEDGER CHECKPOINT PRUNE_EVERY [drain]`: a trainer's loop.

Its checkpoint has a line for each group: what it would train on, and the cursor. With `drain`, no
writer is left, so it waits for nothing.
"""

import json
import os
import sys
from pathlib import Path

import streamtap

GROUP_SIZE = 4
_ABANDON_SECONDS = 60
_COLUMNS = ("rollout", "reward", "token_ids", "loss_mask", "logprobs")


def steps_in(checkpoint):
    whole_lines = checkpoint.read_bytes().split(b"\n")[:-1]
    return [json.loads(line) for line in whole_lines]


def main(ledger, checkpoint, prune_every, drain=False):
    (checkpoint := Path(checkpoint)).touch()
    os.truncate(checkpoint, checkpoint.read_bytes().rfind(b"\n") + 1)  # a kill may tear a line
    steps = steps_in(checkpoint)
    cursor = steps[-1]["cursor"] if steps else None
    patience = {"abandon_after": 0.001, "timeout": 0.2} if drain else {}
    patience = patience or {"abandon_after": _ABANDON_SECONDS}
    groups = streamtap.follow(ledger, group_size=GROUP_SIZE, after=cursor, **patience)
    with checkpoint.open("a") as file:
        for count, group in enumerate(groups, start=len(steps) + 1):
            rows = streamtap.rows(group.rollouts)
            step = {
                "group": group.id,
                "yielded": [rollout.id for rollout in group.rollouts],
                "dropped": group.dropped,
                "rows": [{name: row[name] for name in _COLUMNS} for row in rows],
                "cursor": group.cursor,
                "prunes": count % int(prune_every) == 0,
            }
            print(json.dumps(step, default=list), file=file, flush=True)
            if step["prunes"]:
                streamtap.prune(ledger, before=group.cursor)


if __name__ == "__main__":
    main(*sys.argv[1:])
