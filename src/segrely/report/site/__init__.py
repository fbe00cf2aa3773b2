"""The pages that one site makes of its own results."""
