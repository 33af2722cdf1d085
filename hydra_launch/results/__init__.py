"""Runs on the login side: reads runs, and changes none."""
