"""Runs in a supervisor: starts ranks, watches them, judges each ending and makes the next move."""
