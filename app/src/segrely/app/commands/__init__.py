"""The public functions, and the commands that are no step of the study."""
