"""Training with nnU-Net. `recipes` and `workspace` import neither it nor torch."""
