"""NCCL and CUDA. These run wherever there is a GPU."""

import pytest
import torch

from hydra_launch.runs.folder import RunFolder
from hydra_launch.training.metrics import Metrics
from support.runs import next_lease

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

ON_GPUS = [
    "launch.device=cuda",
    f"num_gpus={min(torch.cuda.device_count(), 2)}",
    "launch.env.CUBLAS_WORKSPACE_CONFIG=':4096:8'",
]


def test_resume_on_gpus_is_exact(project):
    project.train(*ON_GPUS, "output_dir=outputs/calm")
    project.train(*ON_GPUS, "launch.checkpoint_every=3", "+workers=fork", CUES="raise@8:0 kill@21:0")
    assert project.status()["attempts"] == 3
    assert project.outcome() == project.outcome(project.path / "outputs/calm")


@pytest.mark.parametrize("options", [["amp=fp16"], ["amp=bf16", "parallel=fsdp"]])
def test_default_project_learns_on_gpus(project, options):
    project(*ON_GPUS, *options, "output_dir=outputs/run", "launch.checkpoint_every=50")
    assert project.status()["result"]["accuracy"] >= 0.95


def test_logging_does_not_wait_for_the_gpu(tmp_path):
    metrics, total = Metrics(), torch.zeros((), device="cuda")
    metrics.open(next_lease(RunFolder(tmp_path)))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step in (1, 2):
            metrics.log(step, {"total": total.add_(1)})
    finally:
        torch.cuda.set_sync_debug_mode("default")
    metrics.sync_up_to(metrics.mark())
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1, "total": 1.0}\n{"step": 2, "total": 2.0}\n'
