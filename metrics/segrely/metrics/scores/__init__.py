"""The scores of one prediction against one reference."""
