"""Runs on the login side: plans runs, creates their folders, and starts them here or on Slurm."""
