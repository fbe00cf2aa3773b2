"""The terminal."""

from segrely.app.cli.commands import app, main

__all__ = ["app", "main"]
