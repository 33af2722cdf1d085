"""Checkpoints in whole runs: another number of ranks, retention, `init_from` and evaluation."""

import collections
import json

import pytest
import safetensors.torch
import torch
import xxhash

from hydra_launch.checkpoint.weights import export

SHARDED = """
    import copy, json, torch, hydra_launch, workload
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def main(cfg):
        run = hydra_launch.current()
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(1, 513), nn.Tanh(), nn.Linear(513, 515), nn.Linear(515, 2)).double().to(run.device)
        model.register_buffer("mine", torch.zeros((), device=run.device))
        teacher, own = copy.deepcopy(model), {"queue": torch.arange(300_000.0).roll(run.rank)}
        if cfg.fsdp:
            wrapped = fully_shard(model, mesh=init_device_mesh(run.device.type, (run.world_size,)))
        else:
            wrapped = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
        optimizer = torch.optim.Adam(model.parameters())
        run.track(model=wrapped, optimizer=optimizer, teacher=teacher, own=own)
        workload.trace(mine=model.mine.item(), queue=own["queue"][0].item())
        for index in run.steps(run.loader(range(120), 12, shuffle=True)):
            workload.reach(run.step)
            (wrapped(index.to(run.device)[:, None].double() / 100) - 1).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            model.mine += run.rank + 1
            workload.trace(step=run.step, samples=index.tolist())
"""


@pytest.mark.parametrize("fsdp", ["false", "true"])
def test_resume_on_another_number_of_ranks_takes_the_same_samples_to_the_same_weights(project, fsdp):
    project.write("sharded.py", SHARDED)
    options = ["entry=sharded:main", f"+fsdp={fsdp}", "launch.checkpoint_every=1", "launch.max_restarts=0"]
    project.train(*options, "output_dir=outputs/calm")
    project.train(*options, "num_gpus=4", CUES="raise@3", status=1)

    checkpoint = project.run / "checkpoints/step-2"
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    assert all(
        xxhash.xxh3_64_hexdigest((checkpoint / name).read_bytes()) == digest
        for name, digest in manifest["files"].items()
    )
    stored = [safetensors.torch.load_file(checkpoint / f"rank-{rank}.safetensors") for rank in range(4)]
    frozen = list(map(safetensors.torch.load_file, checkpoint.glob("*.frozen.safetensors")))
    for name in ("model/2.weight", "optimizer/state/2/exp_avg", "teacher/2.weight"):
        assert sum(tensors[name].numel() for tensors in stored + frozen if name in tensors) == 513 * 515
    writers = [any(name.endswith(("2.weight", "2/exp_avg", "2/exp_avg_sq")) for name in tensors) for tensors in stored]
    assert sum(writers) >= 3

    project("resume", project.run, CUES="raise@4", status=1)
    assert [(line["mine"], line["queue"]) for line in project.trace(3) if "mine" in line] == [
        (0, 299_997),
        (8, 299_997),
    ]
    project("resume", project.run, "num_gpus=3", CUES="raise@6", status=1)
    project("resume", project.run, "num_gpus=2", CUES="raise@8", status=1)
    project("resume", project.run, "num_gpus=1")

    def batches(run):
        found = collections.defaultdict(list)
        for line in (line for rank in range(4) for line in project.trace(rank, run) if "step" in line):
            found[line["step"]] += line["samples"]
        return {step: sorted(samples) for step, samples in found.items()}

    assert batches(project.run) == batches(project.path / "outputs/calm")
    for name in ("run", "calm"):
        export(project.path / "outputs" / name, project.path / name, "model")
    ours, calm = (safetensors.torch.load_file(project.path / name) for name in ("run", "calm"))
    torch.testing.assert_close({**ours, "mine": None}, {**calm, "mine": None})


def test_after_ten_restarts_retention_holds_and_the_best_is_kept(project):
    project.train("launch.checkpoint_every=1", CUES=" ".join(f"raise@{step}" for step in range(11, 31, 2)))
    assert project.status()["attempts"] == 11
    assert project.checkpoints() == ["best-20", "step-29", "step-30"]


def test_own_progress_beats_init_from_and_evaluation_leaves_the_record_alone(project, undisturbed):
    project.train()
    source, project.run = project.run, project.path / "outputs/tuned"
    project.train(f"launch.init_from='{source}'", "output_dir=outputs/calm")
    project.train(f"launch.init_from='{source}'", "launch.checkpoint_every=1", CUES="raise@5")
    assert project.outcome() == project.outcome(project.path / "outputs/calm") != undisturbed()

    record = {path: path.read_bytes() for path in project.run.rglob("*") if path.is_file()}
    project("resume", project.run, "eval_only=true")
    project.train("eval_only=true", "launch.init_from=best")
    latest, best = (status["result"] for status in project.statuses(project.run / "evaluations"))
    assert (latest, best["epilogues"]) == (project.status()["result"], [0, 1])
    assert record == {path: path.read_bytes() for path in record}
    assert "at step 20" in project("export", project.run / "best", "best.safetensors")


def test_resume_with_other_settings_reaches_the_optimizer_and_its_schedule(project):
    project.write(
        "tuned.py",
        """
        import torch, hydra_launch
        from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR

        def main(cfg):
            run, weight = hydra_launch.current(), torch.nn.Parameter(torch.ones(1))
            plain, scheduled = (torch.optim.SGD([weight], cfg.lr, weight_decay=cfg.lr / 2) for _ in range(2))
            schedule = SequentialLR(scheduled, [LinearLR(scheduled, total_iters=2), CosineAnnealingLR(scheduled, cfg.epochs)], [2])
            run.track(optimizers=[plain, scheduled], schedule=schedule)
            for _ in run.epochs(cfg.epochs):
                for _ in run.steps(range(1)):
                    run.log(plain=plain.param_groups[0]["lr"], decay=plain.param_groups[0]["weight_decay"], scheduled=scheduled.param_groups[0]["lr"])
                    schedule.step()
        """,
    )
    project.train("entry=tuned:main", "+lr=0.5", "+epochs=9", "output_dir=outputs/calm")
    project.train("entry=tuned:main", "+lr=0.1", "+epochs=4")
    assert "has reached epoch 4 already" in project("resume", project.run, "epochs=2", status=1)
    project("resume", project.run, "lr=0.5", "epochs=9")
    ours, calm = (project.outcome(project.path / "outputs" / name)[1].splitlines() for name in ("run", "calm"))
    assert ours[4:] == calm[4:] and len(ours) == 9
    assert {"entry=tuned:main", "lr=0.5", "epochs=9"} < set(project.status()["overrides"])
    assert "+epochs=4" not in project.status()["overrides"]
