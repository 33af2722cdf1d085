"""A plan in, started runs out: on this machine or on Slurm."""
