"""The queue and the thread between a `Ledger` and its store."""
