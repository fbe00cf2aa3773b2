"""Graded corruptions. Each alters the scans inside the foreground, and nothing outside it."""
