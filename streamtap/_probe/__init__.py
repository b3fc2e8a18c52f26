"""Finds out what a server can give, by trying it."""
