"""Graded corruptions. Each alters the scans inside the brain, and nothing outside it."""
