"""NCCL and CUDA. These run wherever there is a GPU."""

import os

import pytest
import torch

from hydra_launch.checkpoint.digests import digest
from hydra_launch.runs.folder import RunFolder
from hydra_launch.training.metrics import Metrics
from support.runs import next_lease
from support.stops import PRELUDE, stop_and_compare

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture
def project(project):
    project.env["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(
        map(str, range(torch.cuda.device_count()))
    )
    return project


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


def test_lm_passes_the_drill_on_gpus(project):
    assert "PASSED" in project("drill", "project=lm", "steps=40", "eval_every=10", *ON_GPUS)


def test_digest_sees_one_changed_bit():
    tensor = torch.rand(5_000_001, device="cuda").bfloat16()
    before = digest(tensor)
    assert digest(tensor.clone()) == before
    tensor[-1].neg_()
    assert digest(tensor) != before


LOOPS = {
    "captured graph": """
    def main(cfg):
        run = hydra_launch.current()
        model, x = nn.Linear(4, 4, device="cuda"), torch.ones(2, 4, device="cuda")
        optimizer, side, graph = torch.optim.Adam(model.parameters(), capturable=True), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        def step():
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step(), step(), step()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            step()
        run.track(model=model, optimizer=optimizer)
        for _ in run.steps(range(99)):
            graph.replay()
            pause(run.step == 5)
        return model.weight
    """,
    "fused, channels last": """
    def main(cfg):
        run, model = hydra_launch.current(), nn.Conv2d(4, 8, 3).to("cuda", memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        run.track(model=model, optimizer=optimizer)
        for _ in run.steps(range(99)):
            model.weight.grad = model.weight.detach().sin()
            optimizer.step()
            pause(run.step == 5)
        return model.weight
    """,
    "offloaded FSDP": """
    def main(cfg):
        from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
        run, model = hydra_launch.current(), fully_shard(nn.Linear(4, 4), offload_policy=CPUOffloadPolicy())
        optimizer = torch.optim.Adam(model.parameters())
        run.track(model=model, optimizer=optimizer)
        for _ in run.steps(range(99)):
            optimizer.zero_grad()
            model(torch.ones(2, 4, device="cuda")).square().sum().backward()
            optimizer.step()
            pause(run.step == 5)
        assert optimizer.state[model.weight]["exp_avg"].to_local().is_cpu
        return model.weight.to_local()
    """,
}


@pytest.mark.parametrize("loop", LOOPS)
def test_optimizer_resumes_exactly(project, loop):
    project.write("job.py", PRELUDE + LOOPS[loop])
    assert stop_and_compare(project, "entry=job:main", *ON_GPUS)["stopped_at"] < 99
