"""Runs in a Slurm job: its tasks, its allocation as the leader sees it, and its way back into the queue."""
