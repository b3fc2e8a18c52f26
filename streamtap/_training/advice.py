"""The codes of a `Summary` in words, for the command line and the report."""

from .._feed.drops import DROPS

WARNINGS = {
    "several_models": "More than one model could be the policy, so `rows` and `export` refuse. "
    "Name it with --model or `models=`, or make a judge's or a guard's calls inside "
    "`streamtap.aside()`.",
    "unlabelled_calls": "These calls have no `rollout` label while others do, so they may be "
    "missing from an episode. Carry labels into thread and process pools with `streamtap.bind`.",
    "duplicate_calls": "These calls were, or seem to have been, recorded more than once. Only a "
    "copy that a response id or a log's line proves is counted once. Tap each call in one place, "
    "and replay each log once.",
    "filtered_sampling": "These choices were drawn under top-p, top-k, a penalty or a constraint, "
    "which the trainer must apply too before it compares logprobs. Turn it off with `sampling=`, "
    "or record sampling masks, which make up for all but a penalty or a bias.",
    "no_upstream": "A proxy served these calls with no ids, and no call to an engine was recorded "
    "behind them. Use `streamtap.attach` on the client that the proxy calls the engine with.",
    "routed_experts_missing": "These samples lack the routed experts of some positions, so their "
    "rows have none. Ask for experts on every call, and after a drift from position 0.",
    "sampling_mask_missing": "These samples lack the sampling masks of some trained tokens. Ask "
    "for masks on every call, or drop the rows that have `sampling_mask_missing`.",
}
"""What each warning means, and its remedy."""

REASONS = {
    "incomplete_rollout": "a call of their rollout was lost; see export --include-incomplete",
    "unlabelled_call": f"their episode is dropped: {DROPS['unlabelled_call']}",
    "interrupted": f"their episode is dropped: {DROPS['interrupted']}",
    "no_reward": f"their episode is dropped: {DROPS['no_reward']}",
    "evaluation": "their episode is an evaluation",
    "episode_open": "their episode has not ended",
    "episode_failed": "their episode failed",
    "after_end": "their episode had ended without them",
    "aside": "they were made inside `streamtap.aside()`",
    "other_model": "their model is not one of those named",
    "other_branch": "they are not in the branch that ends their rollout",
    "raw_logprobs": "they were decoded greedily, or their logprobs may be from before the "
    "temperature or a filter. Sample at temperature 1 with no filter, or use `ask=` or the gateway "
    "on a vLLM that has `--logprobs-mode processed_logprobs`. For a trainer that computes its own, "
    "pass include_raw_logprobs=True (--include-raw-logprobs)",
    "media": "their prompt has images, audio or files, for which its ids are only placeholders. "
    "If you give the trainer the same media, pass include_media=True (--include-media)",
    "no_messages": "their messages were not kept. Record with `Ledger(path, keep_messages=True)`, "
    "or with --keep-messages",
    "messages_lost": "some of their conversation is not in the ledger: a line is damaged, or a "
    "request only names what the server holds",
    "not_sampled": "they were searched for or forced, and not drawn",
    "not_served": "they are not known to have reached the client",
    "duplicate": "another rollout has a recording of the same call",
    "aborted": "they were stopped from outside; see export --include-aborted",
    "unverified": "the server sent no count; see export --include-unverified",
    "partial": "ids are missing",
    "conflict": "their ids are contradicted",
    "absent": "the server sent no ids; `streamtap probe URL` shows how to ask for them",
    "misaligned": "their logprobs are missing or do not pair; see export --include-unaligned",
    "prompt_missing": "the server sent no prompt ids",
    "prompt_miscounted": "their prompt ids disagree with the server's count",
    "empty": "nothing was sampled",
}
"""Why choices are left out."""
