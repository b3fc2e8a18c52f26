import pytest

from streamtap.testing import StubReply
from tests.ledger.stores import write
from tests.rollouts.agent import ask, said, user

HOSTILE = '</script><img src=x onerror="document.title=1">\x1b[2J\x9b\u202e[bold]'


@pytest.fixture(scope="package")
def ledger(tmp_path_factory):
    """A drift and a weight change in one rollout, a gap in another, and hostile text in a third.

    Beside it, the ledger `reasoning` has a client that dropped a reply's reasoning.
    """
    path = tmp_path_factory.mktemp("view") / "runs"
    spelled = StubReply(token_ids=list(b"Hello"), weight_versions={0: "v1", 2: "v2"})
    running = {"include_usage": True, "continuous_usage_stats": True}
    dropping = StubReply("The quiet fox", fault="drop", fault_at=1)
    records = [
        ask([user("Hi")], spelled, rollout="drift", return_weight_versions=True, top_logprobs=2),
        ask([user("Hi"), said("Hello"), user("More")], rollout="drift"),
        ask([user("Hi")], dropping, rollout="gap", labels={"env": "b"}, stream_options=running),
        ask([user("Hi")], HOSTILE, rollout=HOSTILE),
    ]
    write(path, records)
    thought = ask([user("Hi")], StubReply("Hello", reasoning="The quiet fox finds the river " * 4))
    forgot = ask([user("Hi"), said("Hello"), user("More")])
    write(path.with_name("reasoning"), [thought, forgot])
    return path
