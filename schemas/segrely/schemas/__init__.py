"""The records and files that pass between steps. Each shape is defined once, here."""
