"""One pass of any network over a sample: its input, its tiles, and what its outputs mean."""
