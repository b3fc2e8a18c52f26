"""What can go wrong in steering. None of it makes the captured ids any less exact."""

from .._core.findings import FindingKind

STEERING_FAILED = FindingKind(
    "steering_failed", "The request went as it was. This is a bug in streamtap: report it."
)
ENGINE_UNKNOWN = FindingKind(
    "engine_unknown", "The request went as it was. Name the engine with `ask`."
)
FLAGS_REFUSED = FindingKind(
    "flags_refused", "The request went as it was. `streamtap probe` shows what the server takes."
)
RENDER_UNAVAILABLE = FindingKind(
    "render_unavailable",
    "Without it, Messages and Responses cannot go through Chat, and may give no sample.",
)
