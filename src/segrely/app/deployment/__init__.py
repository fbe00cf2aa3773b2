"""Using a model on new cases: `calibrate`, `apply`, `flag` and `audit`."""
