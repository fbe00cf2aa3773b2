"""Finding the cases of a cohort, checking them and loading them."""
