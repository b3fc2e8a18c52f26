"""What every other package builds on. It knows no wire format and no storage."""
