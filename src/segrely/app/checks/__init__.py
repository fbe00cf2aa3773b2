"""Trying things before a study: the inputs, the corruptions, a GPU, and the demo."""
