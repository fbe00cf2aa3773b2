"""Combining the aggregates of many sites."""
