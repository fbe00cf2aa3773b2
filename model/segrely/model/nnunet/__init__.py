"""Reading nnU-Net's results folders, and computing as nnU-Net does."""
