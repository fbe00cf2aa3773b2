"""From a hospital's own files to a cohort, and back: `convert` and `export`."""
