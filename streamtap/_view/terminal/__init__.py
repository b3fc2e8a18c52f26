"""Prints calls, trees and tokens with rich."""

from .call import print_call
from .screen import Screen
from .tree import print_tree

__all__ = ["Screen", "print_call", "print_tree"]
