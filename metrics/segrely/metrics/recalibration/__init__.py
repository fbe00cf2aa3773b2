"""Fitting a calibration, and the masks, ranges and probabilities that it gives."""
