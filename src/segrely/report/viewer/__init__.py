"""Pictures of cases: the viewer, still slices, and the review of a conversion."""
