"""What a checkpoint costs, beside torch's own ways. Uses a GPU if there is one: python benchmarks/checkpoints.py [CASE...]

Training time lost is the wall time from asking for a save until it is on disk, less what the steps taken meanwhile need
when undisturbed. So a background writer's drag on the loop counts. Every contender syncs to disk.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
import torch.distributed.checkpoint as dcp
from harness import scratch_project
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from hydra_launch.pytorch import devices

from support.saving import save, tracking  # isort: skip

CASES = {
    "small": (2000, 1024),
    "many": (20_000, 1024),
    "1GB": (64, 2**22),
    "4GB": (256, 2**22),
}  # tensors, and floats in each
SAVES = 7


class Ours:
    def __init__(self, model, folder, device):
        self.tracked, self.step = tracking(folder, device, model=model), 0

    def save(self, urgent=False):
        self.step += 1
        save(self.tracked, self.step, background=not urgent)
        return lambda: not self.tracked.writer.is_busy


class TorchSave:
    def __init__(self, model, folder, device):
        self.model, self.folder, self.step = model, folder, 0

    def save(self):
        self.step += 1
        with (self.folder / f"{self.step}.pt").open("wb") as file:
            torch.save(self.model.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())
        return lambda: True


class AsyncSave:
    """With its staging buffers cached, in shared and (on a GPU) pinned memory, and a writer process."""

    def __init__(self, model, folder, device):
        self.model, self.folder, self.step, gpu = model, folder, 0, device.type == "cuda"
        options = StagingOptions(
            use_pinned_memory=gpu, use_shared_memory=True, use_async_staging=False, use_non_blocking_copy=gpu
        )
        self.stager = DefaultStager(options)
        self.planner = dcp.DefaultSavePlanner(enable_plan_caching=True)

    def save(self):
        self.step += 1
        writer = dcp.FileSystemWriter(self.folder / str(self.step), sync_files=True)
        options = {"async_checkpointer_type": AsyncCheckpointerType.PROCESS, "async_stager": self.stager}
        future = dcp.async_save(self.model.state_dict(), storage_writer=writer, planner=self.planner, **options)
        future = getattr(future, "upload_completion", future)
        return lambda: future.done() and future.result() is not False


class AsyncSaveThread:
    """With a cached staging dict and a writer thread, which spares a CPU run the shared memory."""

    def __init__(self, model, folder, device):
        self.model, self.folder, self.step, gpu = model, folder, 0, device.type == "cuda"
        self.stager = DefaultStager(StagingOptions(gpu, False, False, gpu))

    def save(self):
        self.step += 1
        writer = dcp.FileSystemWriter(self.folder / str(self.step), sync_files=True)
        future = dcp.async_save(self.model.state_dict(), storage_writer=writer, async_stager=self.stager)
        future = getattr(future, "upload_completion", future)
        return lambda: future.done() and future.result() is not False


CONTENDERS = {
    "hydra_launch": Ours,
    "async_save, process": AsyncSave,
    "async_save, thread": AsyncSaveThread,
    "torch.save": TorchSave,
}


def clock(device):
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def make_model(case, device):
    count, size = CASES[case]
    return torch.nn.ParameterList(torch.rand(size, device=device) for _ in range(count))


def lost(contender, device):
    """Seconds lost to each save, in a loop of small kernels that Python's pace bounds."""
    x = torch.ones(64, 64, device=device)

    def steps_until(done):
        count = 0
        while not done():
            for _ in range(50):
                (x @ x).relu()
            count += 1
        return count

    def undisturbed():
        began = clock(device)
        count = steps_until(lambda: time.perf_counter() > began + 0.3)
        return (clock(device) - began) / count

    for _ in range(SAVES + 1):
        before, began = undisturbed(), clock(device)
        count = steps_until(contender.save())
        spent = clock(device) - began
        yield spent - count * (before + undisturbed()) / 2


def measure(case, name):
    device, process = devices.pick_device(), psutil.Process()
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    model = make_model(case, device)
    # A virtual machine is slow to hand out memory that it has not used lately. This spares all contenders alike.
    torch.ones(2 * sum(p.numel() for p in model.parameters()))
    with tempfile.TemporaryDirectory() as folder:
        contender, memory = CONTENDERS[name](model, Path(folder), device), process.memory_info().rss
        first, *later = lost(contender, device)
        extra = (process.memory_info().rss - memory) / sum(p.nbytes for p in model.parameters())
    print(
        f"  {name:20} loses {1000 * statistics.median(later):7.1f} ms a save, {1000 * first:7.1f} ms the first; extra memory {extra:.2f}x",
        flush=True,
    )


def stop_and_restore(case):
    device = devices.pick_device()
    model, times = make_model(case, device), {}

    def note(name, work):
        began = clock(device)
        work()
        times.setdefault(name, []).append(clock(device) - began)

    def restore(folder):
        Ours(model, folder, device).tracked.arrive()

    for _ in range(5):
        folder = Path(tempfile.mkdtemp())
        ours, theirs = Ours(model, folder, device), TorchSave(model, folder, device)
        note("signal to commit", lambda ours=ours: ours.save(urgent=True))
        note("torch.save", theirs.save)
        note("restore", lambda folder=folder: restore(folder))
        note("torch.load", lambda folder=folder: model.load_state_dict(torch.load(folder / "1.pt")))
        shutil.rmtree(folder)
    print(
        "  " + "; ".join(f"{name} {1000 * statistics.median(found):.0f} ms" for name, found in times.items()),
        flush=True,
    )


LOOP = """
    import time, torch, hydra_launch

    def main(cfg):
        run, began = hydra_launch.current(), None
        for step in run.steps(range(200_001)):
            began = began or time.perf_counter()
        return {"step_us": (time.perf_counter() - began) / 0.2}

    class Counted:
        loaded = 0
        def __len__(self): return 10_000_000
        def __getitem__(self, index):
            self.loaded += 1
            return index

    def deep(cfg):
        loader, began = hydra_launch.current().loader(Counted(), 256, shuffle=True), time.perf_counter()
        next(loader.from_sample(9_000_000, seed=0))
        return {"seconds": time.perf_counter() - began, "samples loaded": loader.dataset.loaded}
"""


LORA = """
    import json, time, torch, hydra_launch
    from hydra_launch.training.data.fingerprint import fingerprint

    def main(cfg):
        run, base = hydra_launch.current(), torch.nn.ParameterList(torch.rand(2**22) for _ in range(64)).requires_grad_(False)
        model = torch.nn.ModuleList([base, torch.nn.Linear(512, 512)])
        optimizer = torch.optim.AdamW(model[1].parameters())
        run.track(model=model, optimizer=optimizer)
        for _ in run.steps(range(600)):
            model[1](torch.ones(512)).sum().backward()
            optimizer.step()
            time.sleep(0.05)
        saves = [json.loads(line) for line in (run.dir / "events/checkpoints.jsonl").open()]
        newest = run.dir / "checkpoints" / saves[-1]["name"]
        batch, began = [torch.rand(256, 3, 224, 224), torch.arange(256)], time.perf_counter()
        fingerprint(batch)
        return {
            "fingerprint of 154 MB, ms": 1000 * (time.perf_counter() - began),
            "saves in 30 s": len(saves),
            "stall of each, ms": [round(1000 * save["stall"]) for save in saves],
            "written": sum(file.stat().st_size for file in newest.iterdir() if "frozen" not in file.name),
            "trainable state": 3 * sum(p.nbytes for p in model[1].parameters()),
        }
"""


def frozen_costs():
    with scratch_project() as project:
        project.write("lora.py", LORA)
        project("entry=lora:main", "launch.device=cpu")
        print(f"1 GB of frozen weights: {project.statuses()[0]['result']}")


def loop_costs():
    for what, words in {
        "run.steps on 2 ranks": ["entry=loop:main", "num_gpus=2"],
        "resuming at sample 9 million of 10": ["entry=loop:deep"],
    }.items():
        with scratch_project() as project:
            project.write("loop.py", LOOP)
            project(*words, *["launch.device=cpu"] * (torch.cuda.device_count() < 2))
            print(f"{what}: {project.statuses()[0]['result']}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:2] == ["--one"]:
        measure(*sys.argv[2:])
        sys.exit()
    for case in sys.argv[1:] or ["small", "1GB", *["4GB"] * torch.cuda.is_available(), "loop", "frozen"]:
        if case in ("loop", "frozen"):
            {"loop": loop_costs, "frozen": frozen_costs}[case]()
            continue
        print(f"{CASES[case][0]:,} tensors of {CASES[case][1] * 4:,} bytes, on {devices.pick_device()}", flush=True)
        for name in CONTENDERS:  # each in a process of its own
            done = subprocess.run([sys.executable, __file__, "--one", case, name], capture_output=True, text=True)
            print(done.stdout.rstrip() or f"  {name} failed: {done.stderr.splitlines()[-1]}", flush=True)
        stop_and_restore(case)
