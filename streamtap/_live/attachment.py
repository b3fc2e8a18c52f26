"""Which calls of an attached client are recorded, and the warning for those that cannot be."""

import warnings

from .._core.labels import current_labels
from .._wire.other_apis import api_at
from .._wire.paths import is_generation
from .pending import PendingCall, Settings


class NotRecordedWarning(UserWarning):
    """An attached client makes generation calls that streamtap does not record."""


class Attachment:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._warned: set[str] = set()

    def pending_call(self, method: str, path: str, content_encoding: str) -> PendingCall | None:
        """`None` for a request that is not to be recorded."""
        if is_generation(method, path, self.settings.dialect):
            return PendingCall(self.settings, path, current_labels(), content_encoding)
        if method == "POST" and (api := api_at(path)):
            self.warn_of(api)
        return None

    def warn_of(self, api: str, stacklevel: int = 1) -> None:
        if api not in self._warned:
            self._warned.add(api)
            message = (
                f"This client's calls to {api} are not recorded, as streamtap does not read that "
                "API. Give attach a `dialect=` of your own for it, or use another endpoint."
            )
            warnings.warn(message, NotRecordedWarning, stacklevel=stacklevel + 1)
