"""What only the carrier of the bytes can know."""

from .._core.findings import FindingKind

# It leaves the verdict alone: if tokens are missing, the bytes that did come show it.
STREAM_INTERRUPTED = FindingKind(
    "stream_interrupted", "Check the connection and the timeouts, and retry the call."
)
CLIENT_LEFT = FindingKind(
    "client_left", "Raise the client's timeout, or stop generating when it leaves."
)
CLIENT_DISCONNECTED = STREAM_INTERRUPTED.fault("The client disconnected")
CHUNK_NOT_BYTES = FindingKind(
    "chunk_not_bytes", "Tap the body's bytes, before they are decoded or parsed.", "partial"
)
BODY_UNDECODABLE = FindingKind(
    "body_undecodable", "Ask for `Accept-Encoding: identity` if this recurs.", "partial"
)
LABELS_FAILED = FindingKind(
    "labels_failed", "Make the `labels` function return a dict of strings for every request."
)
