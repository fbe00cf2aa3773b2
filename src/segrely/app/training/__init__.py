"""The `segrely train` command. See docs/training.md."""
