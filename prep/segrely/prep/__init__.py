"""Checking a cohort, corrupting its scans, and making phantoms."""
