"""State that differs between ranks, and what DDP learns as it goes."""

import pytest

from support.stops import PRELUDE, stop, stop_and_compare

STATES = """
    import torch.distributed as dist
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor import DTensor, Shard

    def main(cfg):
        run = hydra_launch.current()
        model = nn.parallel.DistributedDataParallel(nn.Sequential(*(nn.Linear(4, 4) for _ in range(2))))
        whole, inner = (ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01) for _ in range(2))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(whole, 0.9)
        signs = torch.ones(2**19)
        signs[run.rank] = -1
        stage = nn.Module()
        mesh = dist.init_device_mesh("cpu", (run.world_size, 1), mesh_dim_names=("pp", "tp"))["tp"]
        stage.weight = nn.Parameter(DTensor.from_local(torch.rand(4), mesh, [Shard(0)]))
        run.track(model=model, whole=whole, inner=inner.optim, scheduler=scheduler, signs=signs, stage=stage)
        for _ in run.steps(range(80)):
            model.zero_grad()
            model(torch.rand(3, 4)).square().sum().backward()
            whole.step(), inner.step(), scheduler.step(), signs.neg_()
            stage.weight.data.mul_(1.01)
            pause(run.step == 5)
        ours = [model.module[0].weight.tolist(), signs[:2].tolist(), stage.weight.to_local().tolist()]
        dist.all_gather_object(everyones := [None] * run.world_size, ours)
        return everyones
"""


def test_sharded_optimizers_signs_and_pipeline_stages_come_back_to_their_own_ranks(project):
    project.write("job.py", PRELUDE + STATES)
    assert stop_and_compare(project, "entry=job:main", "num_gpus=2", "+note=1")["stopped_at"] < 80
    refusal = project("resume", project.run, "num_gpus=1", "note=2", status=1)
    assert "held another part of inner, stage, whole" in refusal


HOOKED = """
    class Backwards(nn.ModuleList):
        def forward(self, x):
            for layer in reversed(self):
                x = layer(x)
            return x

    def main(cfg):
        run, net, heard = hydra_launch.current(), Backwards(nn.Linear(9, 9) for _ in range(4)), []
        model = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.0004)
        optimizer = torch.optim.Adam(net.parameters(), 0.01)
        net[0].bias.register_hook(lambda gradient: heard.append(run.step))
        if cfg.warm_up:
            model(torch.rand(2, 9)).sum().backward()
        run.track(net=net, optimizer=optimizer)
        steps = []
        for _ in run.steps(range(80)):
            steps.append(run.step)
            optimizer.zero_grad()
            model(torch.rand(2, 9)).square().sum().backward()
            optimizer.step()
            pause(run.step == 5)
        assert heard == [0] * cfg.warm_up + steps
        assert model.reducer._get_zeros_like_grad_buckets()[0].parameters()[0] in set(net[0].parameters())
        return [parameter.tolist() for parameter in net.parameters()]
"""


@pytest.mark.parametrize("warm_up", [0, 1])
def test_ddp_learns_its_own_order_and_hooks_hear_only_real_steps(project, warm_up):
    project.write("job.py", PRELUDE + HOOKED)
    assert stop_and_compare(project, "entry=job:main", "num_gpus=3", f"+warm_up={warm_up}")["stopped_at"] < 80


STREAM = """
    class Numbers(torch.utils.data.IterableDataset):
        def __init__(self, first, stride):
            self.numbers = range(first, 600, stride)
        def __iter__(self):
            return iter(self.numbers)

    def main(cfg):
        run = hydra_launch.current()
        numbers = Numbers(run.rank, run.world_size) if cfg.split else Numbers(0, 1)
        for batch in run.steps(run.loader(numbers, 6) if cfg.ours else torch.utils.data.DataLoader(numbers, 3)):
            print(*batch.tolist(), file=open(f"seen-{run.rank}", "a"), flush=True)
            pause(run.step == 5)
"""


def test_stream_goes_on_with_more_ranks_and_says_that_it_is_not_exact(project):
    project.write("job.py", PRELUDE + STREAM)
    stop(project, "entry=job:main", "num_gpus=2", "+ours=true", "+split=false")
    assert "Not exact: attempt 2: it went on with another number" in project("resume", project.run, "num_gpus=3")
    seen = [int(word) for file in project.path.glob("seen-*") for word in file.read_text().split()]
    assert sorted(seen) == list(range(600)) and (project.path / "seen-2").exists()
    assert project.status()["exact"] is False and "another number of ranks" in project("status", project.run)
    assert "Not exact" in project("report", project.run) and "not exact: " in (project.run / "report.html").read_text()


def test_stream_that_splits_itself_is_refused_where_samples_would_be_lost(project):
    project.write("job.py", PRELUDE + STREAM)
    words = ["entry=job:main", "num_gpus=2", "+split=true"]
    assert "gives each rank other samples" in project(*words, "+ours=true", status=1)
    stop(project, *words, "+ours=false")
    assert "would skip and repeat" in project("resume", project.run, "num_gpus=3", status=1)
