"""Digests of what was asked and answered, the same in every dialect."""
