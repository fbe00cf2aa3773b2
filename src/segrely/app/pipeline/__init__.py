"""Joining the steps: prepare, predict, evaluate, and all three as one study."""
