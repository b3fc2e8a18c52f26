"""What each engine has to be asked before it sends token ids. No I/O."""

from .flags import with_token_flags

__all__ = ["with_token_flags"]
