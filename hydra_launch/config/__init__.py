"""From a command line to validated, frozen configs."""
