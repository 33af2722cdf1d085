"""Runs in a rank, from the fork to the user's function."""
