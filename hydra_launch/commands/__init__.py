"""Holds only the name by which every `launch.py` calls the command line."""
