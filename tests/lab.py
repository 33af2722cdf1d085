"""Starts the test cluster by hand. Needs root.

eval "$(python3 tests/lab.py up)"    start it, and point this shell at it
python3 tests/lab.py down
"""

import sys

from support.lab import Lab, install, obstacle

if __name__ == "__main__":
    action = sys.argv[1] if sys.argv[1:] else None
    if action not in ("install", "up", "down"):
        sys.exit(__doc__)
    if action != "down":
        install(*sys.argv[2:])
    if action != "install" and obstacle():
        sys.exit(obstacle())
    if action == "up":
        Lab(accounting=True).up()
        print(f"export SLURM_CONF={Lab().conf}")
    elif action == "down":
        Lab().down()
