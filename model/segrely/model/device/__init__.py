"""The work that runs on a CPU or a GPU, and measuring it."""
