"""What other libraries need, one file for each. None is imported here unless the user's code has imported it."""
