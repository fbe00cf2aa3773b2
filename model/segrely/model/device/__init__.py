"""Running networks on a CPU or a GPU, and reducing their outputs there."""
