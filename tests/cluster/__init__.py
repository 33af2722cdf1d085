"""Real jobs on the test cluster."""
