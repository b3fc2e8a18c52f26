"""The parts of `DeltaMerger`: a choice being merged, the rules, and what only order shows."""
