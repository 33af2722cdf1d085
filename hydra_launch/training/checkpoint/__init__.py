"""Tracked state to files and back. The format is described in docs/checkpoints.md."""
