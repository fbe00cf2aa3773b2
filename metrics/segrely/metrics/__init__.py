"""Per-case scores, statistics and cohort summaries, as functions on arrays and tables."""
