"""The only place that runs Slurm commands or knows their output."""
