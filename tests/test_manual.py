"""The manual's commands and code, run as they are written."""

import os
import re
import shutil
import sys
import tarfile

import pytest
import torch
from project import REPOSITORY

from hydra_launch.commands import usage
from hydra_launch.config import keys

PAGES = {path.name: path.read_text() for path in [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", ["README.md", "sweeps.md", "clusters.md", "your-code.md"])
def test_commands_work(cluster, page):
    # The cluster's GPUs are placeholders. `make` is what CI itself runs.
    cluster.write(".config/hydra-launch/slurm/mycluster.yaml", "# @package _global_\nlaunch: {device: cpu}\nslurm: {}")
    shutil.copy(REPOSITORY / "launch.py", cluster.path)
    cluster.write("example.py", blocks("README.md", "python")[0])
    scripts = [block for block in blocks(page, "sh") if not block.startswith("make")]
    assert scripts
    for script in scripts:
        cluster("-ec", script, program=["bash"], PATH=f"{os.path.dirname(sys.executable)}:{cluster.env['PATH']}")
    assert {status["state"] for status in cluster.statuses()} <= {"completed"}


def test_example_loop_resumes_exactly(project):
    project.write("example.py", blocks("README.md", "python")[0])
    assert "PASSED" in project("drill", "entry=example:main", "+lr=0.01", "+epochs=5", "num_gpus=2")


def test_example_profile_is_accepted(project):
    project.write("configs/slurm/example.yaml", blocks("clusters.md", "yaml")[0])
    assert "#SBATCH --time=720" in project("+slurm=example", "--dry-run")


def test_run_of_format_1_opens_resumes_and_reads_without_the_package(project):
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
    assert len((project.run / "metrics.jsonl").read_text().splitlines()) == 30


def test_reference_names_every_key_and_command():
    names = [*(set(keys.TOP) - {"launch"}), *(f"launch.{key}" for key in keys.LAUNCH), *usage.COMMANDS]
    assert [name for name in names if f"`{name}" not in PAGES["reference.md"]] == []
    assert [key for key in (*keys.PROFILE, *keys.COMMON_OPTIONS) if f"`{key}`" not in PAGES["clusters.md"]] == []


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    folder = REPOSITORY if (REPOSITORY / page).exists() else REPOSITORY / "docs"
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        file = folder / (target or page)
        assert file.exists(), target
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], (
            anchor
        )
