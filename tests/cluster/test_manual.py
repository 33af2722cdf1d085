"""The manual's commands and code, run as they are written."""

import os
import shutil
import sys

import pytest

from support.manual import blocks
from support.project import REPOSITORY


# A dry run and a drill leave no run behind.
@pytest.mark.parametrize(
    ("page", "runs"), [("README.md", 5), ("sweeps.md", 6), ("clusters.md", 0), ("your-code.md", 0)]
)
def test_commands_work(cluster, page, runs):
    # The cluster's GPUs are placeholders. `make` is what CI itself runs.
    cluster.write(".config/hydra-launch/slurm/mycluster.yaml", "# @package _global_\nlaunch: {device: cpu}\nslurm: {}")
    shutil.copy(REPOSITORY / "launch.py", cluster.path)
    cluster.write("example.py", blocks("README.md", "python")[0])
    scripts = [block for block in blocks(page, "sh") if not block.startswith("make")]
    assert scripts
    for script in scripts:
        cluster("-ec", script, program=["bash"], PATH=f"{os.path.dirname(sys.executable)}:{cluster.env['PATH']}")
    assert [status["state"] for status in cluster.statuses()] == ["completed"] * runs
