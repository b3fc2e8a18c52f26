"""The exceptions. A server's faults are never among them: those become findings."""


class Error(Exception):
    """Base of every error that streamtap raises for bad input or storage."""


class UsageError(Error, ValueError):
    """The caller passed an argument that cannot work."""


class CaptureError(Error):
    """streamtap itself failed on a stream. Raised only with `strict=True`."""
