"""From per-case scores to the tables of a cohort."""
