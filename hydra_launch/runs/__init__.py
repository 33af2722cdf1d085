"""The run folder, which is the whole truth about a run."""
