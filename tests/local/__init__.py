"""Real commands, processes and signals on this machine."""
