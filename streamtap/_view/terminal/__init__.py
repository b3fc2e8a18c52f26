"""Prints calls, trees, transcripts and tokens with rich."""

from .call import print_call
from .screen import Screen
from .transcript import print_transcript
from .tree import print_tree

__all__ = ["Screen", "print_call", "print_transcript", "print_tree"]
