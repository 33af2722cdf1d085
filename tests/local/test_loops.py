"""Loops as people write them, each of which must resume exactly."""

import json
import signal

import pytest
import safetensors.torch

STOPPED = 128 + signal.SIGTERM

LOOPS = """
    import os, random, torch, hydra_launch
    from torch.utils.data import DataLoader

    class Noisy(torch.utils.data.Dataset):
        def __len__(self): return 6
        def __getitem__(self, index): return index + torch.rand(()).item() + random.random()

    class Counting:
        at = 0
        def __iter__(self):
            while self.at < 4:
                self.at += 1
                yield self.at
        def state_dict(self): return {"at": self.at}
        def load_state_dict(self, state): self.at = state["at"]

    def main(cfg):
        run = hydra_launch.current()
        seen, private = [], torch.Generator().manual_seed(1)
        run.track(seen=seen, private=private)

        def take(batches):
            for batch in run.steps(batches):
                mark = run.dir / f"crashed-{run.step}"
                if cfg.crash and not mark.exists():
                    mark.touch()
                    raise RuntimeError(run.step)
                seen.append([str(batch), torch.rand(()).item()])
            seen.append("after a loop")

        persistent = DataLoader(range(90), 45, shuffle=True, num_workers=1, persistent_workers=True)
        take(torch.rand(2, generator=private))
        take(range(10, 13))
        for epoch in run.epochs(2):
            seen.append("before an epoch")
            order = [random.random(), *torch.rand(1, generator=private)]
            take(DataLoader(Noisy(), 2, shuffle=True, num_workers=epoch))
            take(enumerate(run.loader(Noisy(), 3, shuffle=True)))
            take(order)
            take(torch.rand(2))
            take(persistent)
        for _ in range(2):
            take(run.loader(Noisy(), 3, shuffle=True))
        take(Counting())
        take(DataLoader(Noisy(), 3, shuffle=True, generator=torch.Generator().manual_seed(2)))
        take(torch.rand((), generator=private).item() for _ in range(3))
        return seen
"""


def test_every_kind_of_iterable_resumes_at_every_step(project):
    project.write("loops.py", LOOPS)
    for crash in ("false", "true"):
        project("entry=loops:main", f"+crash={crash}", f"output_dir=outputs/{crash}", "launch.checkpoint_every=1")
    calm, rough = project.status("outputs/false"), project.status("outputs/true")
    assert rough["result"] == calm["result"]
    assert (rough["attempts"], rough["steps_redone"]) == (calm["step"] + 1, 0)


@pytest.mark.parametrize("fsdp", ["false", "true"])
def test_no_save_falls_within_gradient_accumulation(project, fsdp):
    project.write(
        "accumulate.py",
        """
        import torch, hydra_launch

        def main(cfg):
            run, model = hydra_launch.current(), torch.nn.Linear(1, 1)
            if cfg.fsdp:
                from torch.distributed.fsdp import fully_shard
                fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            run.track(model=model, optimizer=optimizer)
            for _ in run.steps(range(14)):
                if cfg.fsdp:
                    model.set_requires_gradient_sync(run.step % 4 == 0)
                model(torch.rand(1)).backward()
                if run.step % 4 == 0:
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=cfg.fsdp)
        """,
    )
    project.train("entry=accumulate:main", f"+fsdp={fsdp}", "launch.checkpoint_every=3", "launch.keep_checkpoints=9")
    assert project.checkpoints() == ["step-12", "step-14", "step-4", "step-8"]  # 14 is the finished run's


SCRIPT = """
    import os, signal, torch, hydra_launch

    run = hydra_launch.current()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    seen = []
    run.track(model=model, seen=seen)
    for step in run.steps(range(200)):
        seen.append(step)
        if step == 3:
            os.kill(os.getpid(), signal.SIGTERM)
    assert seen == list(range(200))
    print("finished")
"""


@pytest.mark.parametrize(
    "starter", [[], ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]]
)
def test_current_works_under_plain_python_and_torchrun(project, starter):
    project.write("script.py", SCRIPT)
    assert "finished" not in project.python(*starter, "script.py", status=1 if starter else STOPPED)
    output = project.python(*starter, "script.py")
    assert "Resuming from step" in output and "finished" in output
    assert (project.path / "outputs/script/checkpoints/step-200").is_dir()


LEAVING = """
    import sys, torch, hydra_launch

    run = hydra_launch.current()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    run.track(model=model)
    for epoch in run.epochs(2):
        for _ in run.steps(range(10)):
            if run.step == 4 and sys.argv[1:] == [str(run.rank)]:
                sys.exit(3)
            model(torch.ones(1)).backward()
            if run.step == 7:
                break
        break
    run.log(accuracy=1)
"""


def test_script_that_stops_early_keeps_its_last_state_and_metrics(project):
    project.write("script.py", LEAVING)
    project("output_dir=outputs/run", "num_gpus=2", "--", "script.py")
    assert project.checkpoints() == ["step-7"]
    assert json.loads((project.run / "metrics.jsonl").read_text()) == {"step": 7, "accuracy": 1}


def test_script_that_exits_in_mid_step_neither_hangs_nor_resumes_from_there(project):
    project.write("script.py", LEAVING)
    assert "rank 1" in project("num_gpus=2", "--", "script.py", "1", status=1).rpartition("Failed")[2]
    for _ in range(2):
        assert "Resuming" not in project.python("script.py", "0", status=3)


def test_stop_is_noticed_when_saves_come_faster_than_votes(project):
    project.write(
        "fast.py",
        """
        import hydra_launch, workload

        def main(cfg):
            run = hydra_launch.current()
            for _ in run.steps(range(400)):
                workload.reach(run.step)
        """,
    )
    project.train("entry=fast:main", "num_gpus=2", "launch.checkpoint_every=10", CUES="stop@200:1", status=STOPPED)
    assert 200 <= project.status()["step"] <= 200 + 2 * 32


def test_weights_that_differ_between_ranks_are_never_mixed(project):
    project.write(
        "apart.py",
        """
        import torch, hydra_launch, workload
        from torch.nn.parallel import DistributedDataParallel

        def main(cfg):
            run = hydra_launch.current()
            alone, _ = torch.distributed.new_subgroups(1)
            model, stage = DistributedDataParallel(torch.nn.Linear(1, 1)), DistributedDataParallel(torch.nn.Linear(1, 1), process_group=alone)
            torch.nn.utils.vector_to_parameters(torch.full((2,), float(run.rank)), stage.parameters())
            run.track(model=model, stage=stage)
            for _ in run.steps(range(3)):
                workload.reach(run.step)
            assert [p.item() for p in stage.parameters()] == [run.rank] * 2
            if run.rank == 0:  # as when it loads an average of the weights, to test it
                torch.nn.utils.vector_to_parameters(torch.full((2,), 7.0), model.parameters())
            run.keep_best(1, mode="max")
        """,
    )
    project.train("entry=apart:main", "num_gpus=2", "launch.checkpoint_every=1", CUES="raise@2:0")
    for source in ("latest", "best"):
        project("export", project.run / source, "model")
        assert [value.item() for value in safetensors.torch.load_file(project.path / "model").values()] == [7, 7]


def test_early_stopping_and_gradual_unfreezing_survive_crashes(project):
    project.write(
        "patient.py",
        """
        import collections, numpy, torch, hydra_launch, workload

        def main(cfg):
            run, model = hydra_launch.current(), torch.nn.Linear(1, 1)
            optimizer = torch.optim.Adam([model.bias])
            state = {"counts": numpy.zeros(1), "recent": collections.deque(maxlen=9), "seen": set(), "wins": []}
            run.track(model=model, optimizer=optimizer, state=state)
            counts, recent, seen, wins = state.values()
            wins.append(run.keep_best(0, mode="max"))
            for epoch in run.epochs(4):
                if epoch >= 1 and len(optimizer.param_groups) == 1:
                    optimizer.add_param_group({"params": [model.weight]})
                for _ in run.steps(range(3)):
                    workload.reach(run.step)
                    model(torch.ones(1)).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    counts += 1
                    recent.append(run.step)
                    seen.add(run.step)
                wins.append(run.keep_best([1, 3, 2, 4][epoch], mode="max"))
                run.keep_best(0, mode="max")  # which waits until that one is on disk
            return [wins, counts.item(), list(recent), len(seen), model.weight.item()]
        """,
    )
    options = ["entry=patient:main", "launch.checkpoint_every=4"]
    assert "has gained parameter groups" in project.train(*options, "output_dir=outputs/calm")
    project.train(*options, CUES="raise@7 raise@11")
    result = project.status()["result"]
    assert result[:4] == [[True, True, True, False, True], 12, list(range(4, 13)), 12]
    assert result == project.status("outputs/calm")["result"]
    assert project.checkpoints()[0] == "best-12"


HABITS = {
    "keeps its gradients and its locals": """
        weight, settings = torch.ones(1, requires_grad=True), locals()
        weight.grad = kept = torch.zeros(1)
        run.track(weight=weight, optimizer=(optimizer := torch.optim.SGD([weight], 0.1)))
        for _ in run.steps(range(9)):
            kept.copy_(weight.detach() * settings["cfg"].num_gpus)
            optimizer.step()
            note(weight)
    """,
    "draws on two loaders of one kind": """
        first, second = (forever(DataLoader(range(12), 4, shuffle=True)) for _ in range(2))
        for _ in run.steps(range(9)):
            note(next(first), next(first), next(second))
    """,
    "opens its loader when it first runs dry": """
        loader, batches = DataLoader(range(12), 4, shuffle=True), iter([])
        for _ in run.steps(range(9)):
            if (batch := next(batches, None)) is None:
                batch = next(batches := iter(loader))
            note(batch)
    """,
    "takes a few steps of a sampler in each epoch": """
        loader = DataLoader(range(99), 4, sampler=torch.utils.data.DistributedSampler(range(99)))
        for _ in run.epochs(4):
            for batch in run.steps(loader, total=2):
                note(batch)
        assert len(set(seen)) == 8
    """,
    "has a stateful loader with persistent workers": """
        from torchdata.stateful_dataloader import StatefulDataLoader
        for batch in run.steps(StatefulDataLoader(range(40), 4, num_workers=1, persistent_workers=True)):
            note(batch)
    """,
}

CRASHING = """
    import os, random, time, torch, hydra_launch
    from torch.utils.data import DataLoader

    def forever(loader):
        while True:
            yield from loader

    def main(cfg):
        run, seen = hydra_launch.current(), []
        run.track(seen=seen)
        def note(*values):
            if cfg.crash and run.step in (3, 4, 7) and not (run.dir / str(run.step)).exists():
                (run.dir / str(run.step)).touch()
                while not (run.dir / f"checkpoints/step-{run.step - 1}").exists():
                    time.sleep(0.01)
                os._exit(1)
            seen.append(repr(values))
"""


@pytest.mark.parametrize("habit", HABITS)
def test_code_resumes_exactly_that(project, habit):
    project.write("job.py", CRASHING + HABITS[habit] + "    return seen")
    project("-m", "entry=job:main", "+crash=false,true", "launch.checkpoint_every=1")
    calm, rough = project.statuses()
    assert (rough["result"], rough["exact"], rough["attempts"]) == (calm["result"], True, 4)


def test_ranks_that_have_made_different_numbers_of_passes_give_up_their_search_together(project):
    body = """
        class Random(list):
            def __getitem__(self, index): return random.SystemRandom().random()
        loader = DataLoader(Random(range(9)))
        if run.rank == 0:
            next(iter(loader))
        for batch in run.steps(loader):
            note(batch)
            torch.distributed.barrier()
    """
    project.write("job.py", CRASHING + body)
    assert "Not exact" in project.train("entry=job:main", "+crash=true", "num_gpus=2", "launch.checkpoint_every=1")
