"""The files that describe a cohort: raw, converted, or split for training."""
