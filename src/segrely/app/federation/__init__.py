"""The commands that work on results: `pool`, `compare` and `gap`."""
