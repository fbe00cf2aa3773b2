"""The report of a federation."""
