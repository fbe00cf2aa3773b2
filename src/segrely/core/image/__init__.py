"""Arrays with their geometry, and the NIfTI files that hold them."""
