"""The figures of a run."""

from msgspec import Struct


class Summary(Struct, frozen=True, kw_only=True):
    """What a run holds, and how much of it can be trained on. A proxy's two sides count once."""

    rollouts: int = 0
    """Episodes and other rollouts, whether or not they gave a sample."""
    incomplete_rollouts: int = 0
    """Those with a call that began and has no record."""
    calls: int = 0
    """Each once, however often it was recorded."""
    samples: int = 0
    """The rows of an export."""
    sampled_tokens: int = 0
    """The ids that were recorded, or the server's count where that is higher."""
    trainable_tokens: int = 0
    """Those that are unmasked in a sample."""
    episodes: dict[str, int] = {}
    """Episodes by status, without evaluations."""
    rewards: dict[str, dict[str, float]] = {}
    """The `count`, `mean`, `min` and `max` of finished episodes' rewards, by name.

    The unnamed one is `reward`. Those for single calls are together under `name@call`.
    """
    evaluations: dict[str, int] = {}
    """Evaluation episodes by status."""
    evaluation_rewards: dict[str, dict[str, float]] = {}
    """As `rewards`, for those."""
    statuses: dict[str, int] = {}
    """Calls by status."""
    verdicts: dict[str, int] = {}
    """Choices by verdict."""
    findings: dict[str, int] = {}
    """Calls by the codes of their findings."""
    server_findings: dict[str, int] = {}
    """Steered calls by what their server did not do, in words that give the remedy."""
    links: dict[str, int] = {}
    """Links by kind."""
    drift: dict[str, int] = {}
    """`drifted` links by cause."""
    unresolved: dict[str, int] = {}
    """`unresolved` links by reason."""
    supply: dict[str, int] = {}
    """Calls that were made under `supply=`, by what came of it."""
    models: dict[str, int] = {}
    """Sampled tokens by the model that sampled them, where it is known."""
    weight_versions: dict[str, int] = {}
    """Sampled tokens by the version that sampled them, where it is known."""
    left_out: dict[str, int] = {}
    """Choices that are not trained on, by reason."""
    left_out_tokens: dict[str, int] = {}
    """Sampled tokens that are not trained on, by reason."""
    warnings: dict[str, int] = {}
    """What the ledger suggests and cannot show: how many models, calls or samples, by code."""
    feed: dict[str, int] = {}
    """From `audit` with `group_size` or `after`: what is open, what waits and what is ready."""
    dropped: dict[str, int] = {}
    """The episodes that the groups which are ready would drop, by reason."""
    damage: tuple[str, ...] = ()
    """A message for each part of the ledger that could not be read."""

    @property
    def trainable_share(self) -> float | None:
        """From 0 to 1; `None` if no token is known to have been sampled."""
        return self.trainable_tokens / self.sampled_tokens if self.sampled_tokens else None
