"""Running named jobs on SLURM, or in processes of this machine. Only `jobs` needs submitit."""
