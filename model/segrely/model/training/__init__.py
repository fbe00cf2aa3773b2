"""Training with nnU-Net. `workspace` imports neither it nor torch."""
