"""Starts ranks, watches them, and decides what follows each ending."""
