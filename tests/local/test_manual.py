"""The manual's commands and code, run as they are written."""

import json
import tarfile

import pytest
import torch

from support.manual import blocks
from support.project import REPOSITORY


def test_example_loop_resumes_exactly(project):
    project.write("example.py", blocks("README.md", "python")[0])
    assert "PASSED" in project("drill", "entry=example:main", "+lr=0.01", "+epochs=5", "num_gpus=2")


def test_example_profile_is_accepted(project):
    project.write("configs/slurm/example.yaml", blocks("clusters.md", "yaml")[0])
    assert "#SBATCH --time=720" in project("+slurm=example", "--dry-run")


def test_run_of_format_1_opens_resumes_and_reads_without_the_package(project, undisturbed):
    with tarfile.open(REPOSITORY / "tests/released/format-1.tar.gz") as archive:
        archive.extractall(project.run, filter="data")
    record = project.run / "run.json"
    record.write_text(record.read_text().replace("/tmp/format-1", str(project.path)))
    assert (project.status()["state"], project.status()["step"]) == ("failed", 14)

    scope = {}
    exec(blocks("checkpoints.md", "python")[-1], scope)
    weights = scope["read_model"](project.run / "checkpoints/step-12")
    assert weights["0.weight"].shape == (32, 8) and torch.equal(weights["1.num_batches_tracked"], torch.tensor(12))

    assert "Resuming from step 12" in project("resume", project.run)
    assert project.status()["result"]["epilogues"] == [0, 1, 2]
    # Its first steps were taken on another processor, whose last bits may differ. A wrong resume changes the first.
    ours, theirs = (list(map(json.loads, text.splitlines())) for _, text in (project.outcome(), undisturbed()))
    assert ours == [pytest.approx(row, rel=1e-4) for row in theirs] and len(ours) == 30
