"""Scoring one case under all its conditions."""
