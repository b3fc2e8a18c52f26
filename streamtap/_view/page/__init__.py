"""One HTML file that loads nothing. Its data is JSON, which `assets/` draws as text nodes."""

from .document import render_page

__all__ = ["render_page"]
