"""Runs in the user's loop: `Run`, with its steps, data and metrics."""
