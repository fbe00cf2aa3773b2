"""Loading nnU-Net v2 models and running them. The only package that imports torch."""
