"""A long run of real processes, with faults, judged by what each agent received.

agents     Play episodes through the gateways, and note what they got.
engine     A process: the stub engine, busy, stale, aborting and paused by turns.
gateway    A process: `streamtap serve`, on a disk that can be made slow.
trainer    A process: follows, keeps a checkpoint and prunes.
cluster    Starts and ends those processes.
faults     Kills, and slow and full disks.
oracle     Compares what the trainer got with what the agents did.
runs       The soak and the overload, which `python -m tests.soak` runs.
"""
