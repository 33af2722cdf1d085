"""Runs in the user's loop: tracked state to files and back, in the format of docs/checkpoints.md."""
