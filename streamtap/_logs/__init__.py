"""Reads saved logs back into records."""

from ._replay import replay

__all__ = ["replay"]
