"""Episodes, and the state that their entries add up to."""
