"""The store that is a folder of JSON Lines files."""
