"""The data of a loop: `run.loader`, and how any iterable is put back where it was and checked to be there."""
