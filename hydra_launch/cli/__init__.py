"""Runs in your terminal: arguments in, text out, and an exit status."""
