"""What one stream may hold. Each limit is far above real use, and passing one is a finding."""

from typing import Final

MAX_EVENT_BYTES: Final = 64 * 1024 * 1024  # about nine million prompt ids
# For an event with routed experts. Those of 60 layers of 8, at 128k tokens, are 336 MB of base64.
MAX_EXPERTS_EVENT_BYTES: Final = 1024 * 1024 * 1024
MAX_NESTING: Final = 128
MAX_CHOICES: Final = 16_384
MAX_TOKEN_ID: Final = 2**31 - 1  # ids are packed as int32
MAX_COUNT: Final = 2**53  # the largest integer that every JSON reader keeps whole
MAX_HELD_EVENTS: Final = 256  # events kept while the dialect is still unknown
MAX_FINDINGS_PER_CODE: Final = 64  # per choice; the rest are counted in one last finding
