"""Save at the signal from inside other libraries' training loops."""
