"""Shows records to people. Nothing here feeds back into a record, a link or a sample.

    source      Reads a ledger or a saved log as rollouts.
    calls       Each rollout's calls in the order of its tree, and how troubled each one is.
    steps       What stands for a rollout's training step.
    filters     Picks calls. It runs after linking, so it cannot change a link.
    transcript  What each call's prompt adds to its conversation.
    tokens      A choice as a run of tokens, with gaps and weight changes marked.
    drift       The two id sequences of a drifted link, paired up where they part.
    terminal    Draws all that with rich.
    page        Draws all that as one HTML file.

Every string in a record is untrusted, and passes through `text.visible` on its way out.
"""
