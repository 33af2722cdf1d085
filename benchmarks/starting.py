"""Starting and restarting, beside torchrun and plain submitit: python benchmarks/starting.py [local|slurm]"""

import sys
import time
from pathlib import Path

from harness import Lab, compare, median, scratch_project, wait_until

from support import crowd  # isort: skip

# One program for both sides. Its last rank is killed once, at step 5, if there is a file `kill`.
TRAINING = """
    import os, signal, time, torch, torch.distributed as dist

    def main(cfg=None):
        if not dist.is_initialized():
            # A store of its own for each attempt, without which torchrun's restarts can meet stale addresses.
            store, rank, size = next(dist.rendezvous("env://"))
            store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
        optimizer, steps = torch.optim.AdamW(model.parameters()), range(10)
        if cfg is not None:
            import hydra_launch
            hydra_launch.current().track(model=model, optimizer=optimizer)
            steps = hydra_launch.current().steps(steps)
        for count, step in enumerate(steps):
            model(torch.ones(8)).sum().backward()
            optimizer.step()
            if count == 0 and dist.get_rank() == 0:
                print(time.time(), file=open("first-steps", "a"), flush=True)
            if step == 5 and dist.get_rank() == dist.get_world_size() - 1 and os.path.exists("kill"):
                os.remove("kill")
                print(time.time(), file=open("killed", "w"), flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()

    if __name__ == "__main__":
        main()
        os._exit(0)  # gloo sometimes aborts while the interpreter shuts down
"""

PLAIN_SUBMITIT = """
    import os, sys, time, submitit

    class Task(submitit.helpers.Checkpointable):
        def __call__(self):
            import torch
            torch.optim.AdamW(torch.nn.Linear(1, 1).parameters())
            while True:
                print(os.environ.get("SLURM_RESTART_COUNT", 0), time.time(), file=open("steps", "a"), flush=True)
                time.sleep(0.1)

    executor = submitit.SlurmExecutor("outputs")
    executor.update_parameters(time=1, signal_delay_s=10, gres="gpu:1")
    executor.submit(Task())
"""

TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--monitor-interval=0.01",
    "--max-restarts=1",
]
OURS = ["entry=training:main", "launch.device=cpu", "launch.checkpoint_every=2"]


def moments(ranks, ours, kill=False, lab=None):
    """Seconds to the first step, or from the kill to the next one."""
    with scratch_project(lab) as project:
        project.write("training.py", TRAINING)
        if kill:
            project.write("kill", "")
        began = time.time()
        if lab:
            project(*OURS, f"num_gpus={ranks // 2}", "num_machines=2", "+slurm=mycluster", "--wait")
        elif ours:
            project(*OURS, f"num_gpus={ranks}")
        else:
            project.python(*TORCHRUN, f"--nproc-per-node={ranks}", "training.py")
        return float((project.path / "first-steps").read_text().split()[-1]) - (
            float((project.path / "killed").read_text()) if kill else began
        )


def local():
    for ranks in (1, 8):
        ours, theirs = (median(lambda ranks=ranks, side=side: moments(ranks, side)) for side in (True, False))
        compare(f"{ranks} ranks to the first optimizer step", ours, "torchrun", theirs)
    ours, theirs = (median(lambda side=side: moments(4, side, kill=True)) for side in (True, False))
    compare("killed rank to training again, 4 ranks", ours, "torchrun --max-restarts", theirs)
    with scratch_project() as project:
        seconds = crowd.drive(project.run, 1024)[1]
    print("1,024 supervisors: {:.2f} s to start, {:.2f} s to restart, {:.2f} s to stop".format(*seconds))


def slurm():
    with Lab(40) as lab:
        print(
            f"killed rank to training again, 2 nodes x 2 ranks: {median(lambda: moments(4, True, kill=True, lab=lab)):.3g} s"
        )
        with scratch_project(lab) as theirs, scratch_project(lab) as ours:
            theirs.write("plain.py", PLAIN_SUBMITIT)
            theirs.python("plain.py")
            steps = theirs.path / "steps"
            wait_until(steps.exists, "plain submitit")
            ours.slow()
            ours.submit("slurm.time=1", "+epochs=1000")
            ours.wait_for_step()
            (supervisor,) = ours.supervisors()
            own = Path(f"/proc/{supervisor.pid}/smaps_rollup").read_text()
            before = sum(supervisor.cpu_times()[:2])
            time.sleep(20)
            share = (sum(supervisor.cpu_times()[:2]) - before) / 20
            resident = int(own.partition("Rss:")[2].split()[0]) / 1024
            print(f"a waiting supervisor: {resident:.0f} MB resident, {share:.2%} of a core")

            again = ours.wait_for_step(1, attempt=2)["time"]
            our_gap = again - max(line["time"] for line in ours.trace() if line["attempt"] == 1)
            ours("cancel", ours.run)
            wait_until(lambda: "\n1 " in steps.read_text(), "plain submitit to come back", 400)
            first, second = (
                [float(line[2:]) for line in steps.read_text().splitlines() if line[:2] == count]
                for count in ("0 ", "1 ")
            )
            compare("time limit to training again", our_gap, "plain submitit", second[0] - first[-1])


if __name__ == "__main__":
    for part in sys.argv[1:] or ["local", "slurm"]:
        {"local": local, "slurm": slurm}[part]()
