"""What is stored: entries, and records as entries. Nothing here does I/O."""
