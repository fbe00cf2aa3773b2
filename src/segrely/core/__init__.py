"""Volumes, files, cases and labels: what every step shares."""

# It is not read from package metadata, since the images hold the bare source.
VERSION = "0.2.0"
