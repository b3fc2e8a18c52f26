"""The one index: its tables, and the reader that asks them. Both stores use it."""
