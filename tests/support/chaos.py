"""Faults of every kind at seeded random moments. The run must still end exact, once, and leave nothing behind."""

import contextlib
import random
import signal
import time
from collections import Counter

import psutil

from support.frozen import FrozenLaunch
from support.lab import NODES, wait_until

EPOCHS = 60
OPTIONS = [f"+epochs={EPOCHS}", "+workers=fork", "launch.checkpoint_every=7", "launch.keep_checkpoints=3"]
# Faults come faster here than any real run could make progress between them.
OPTIONS += ["launch.max_restarts=100", "launch.max_requeues=100", "launch.hang_timeout=15s"]

EVERYWHERE = [
    "kill rank",
    "segfault",
    "freeze rank",
    "signal rank",
    "kill loader",
    "kill forkserver",
    "damage checkpoint",
    "cancel",
]
LOCAL = [*EVERYWHERE, "kill launcher", "signal all", "ctrl-c", "freeze launch"]
SLURM = [*EVERYWHERE, "kill supervisor", "preempt", "requeue", "warn", "time limit", "crash node", "flaky slurm"]
SILENCES = ["freeze node", "cut off node", "stall node"]  # each of these nodes returns
SLURM += SILENCES

FLAKY = 'if rm "$ONCE" 2>/dev/null; then trap "" TERM; $REAL "$@"; echo "Socket timed out" >&2; exit 1; fi >/dev/null; exec $REAL "$@"'


class Chaos:
    def __init__(self, project, ranks, seed, kinds=None):
        self.project, self.lab, self.chance, self.launcher = project, project.lab, random.Random(seed), None
        self.kinds = kinds or (SLURM if self.lab else LOCAL)
        self.silenced = set()  # attempts that may take a step or two after their successor has begun
        machines = 2 if self.lab and ranks % 2 == 0 else 1
        self.options = [*OPTIONS, f"num_gpus={ranks // machines}", f"num_machines={machines}"]
        if self.lab:
            self.options += [
                "+slurm=mycluster",
                f"slurm.partition={self.chance.choice(['scavenge', 'sudden', 'cancelling'])}",
            ]
            for command in ("squeue", "scontrol"):
                project.shim(command, FLAKY)

    def run(self, faults):
        """Returns how many of each kind struck. Kinds are dealt like cards, so that a short run has many."""
        project, struck, deck = self.project, Counter(), []
        project.slow()
        self._launch()
        while struck.total() < faults and project.status()["state"] != "completed":
            # One fault in three comes whatever the run is doing, such as starting. The rest wait for it to train.
            if self.chance.random() < 2 / 3:
                self._wait_for_training()
            time.sleep(self.chance.uniform(0, 2))
            deck = deck or self.chance.sample(self.kinds, len(self.kinds))
            with contextlib.suppress(psutil.NoSuchProcess):
                if self._strike(deck[-1]):
                    struck[deck[-1]] += 1
            deck.pop()
        project.slow(False)
        project.wait() if self.lab else project.finish(self.launcher)
        wait_until(lambda: not project.processes() and not (self.lab and self.lab.jobs()), "nothing to be left")
        # Two attempts at once would show as steps of an earlier one after those of a later one.
        attempts = [line["attempt"] for line in sorted(project.trace(), key=lambda line: line["time"])]
        attempts = [attempt for attempt in attempts if attempt not in self.silenced]
        assert attempts == sorted(attempts)
        return struck

    def _launch(self):
        if self.lab:
            self.project.train(*self.options)
        else:
            self.launcher = self.project.start_training(*self.options)
            wait_until(
                lambda: (self.project.run / "run.json").exists() and self.project.status()["state"] == "running",
                "the launch",
            )

    def _wait_for_training(self):
        steps = len(self.project.trace())

        def is_training():
            status = self.project.status()
            assert status["state"] != "failed", status["error"]
            return len(self.project.trace()) > steps + 1 or status["state"] == "completed"

        wait_until(is_training, "training", 240)

    def _relaunch(self):
        """As the user would, after a fault that is meant to stop the run."""
        if self.launcher:
            self.launcher.communicate(timeout=120)
        wait_until(lambda: self.project.status()["state"] in ("stopped", "cancelled"), "the stop")
        self._launch()

    def _one(self, depth):
        """A process at that depth below a supervisor: 1 is a forkserver, 2 a rank and 3 a DataLoader's worker."""
        found = [
            p
            for p in self.project.processes()
            if "submitit_main" in " ".join(p.cmdline()) and p.name().startswith("python")
        ]
        found = found if self.lab else [psutil.Process(self.launcher.pid)]
        for level in range(depth):
            found = [
                child for parent in found for child in parent.children() if "forkserver" in " ".join(child.cmdline())
            ]
            if level == 1:  # the other child is the store
                found = [child for child in found if any(file.path.endswith(".log") for file in child.open_files())]
        return self.chance.choice(found) if found else None

    def _strike(self, kind):
        """Returns whether there was anything to strike."""
        project = self.project
        signals = {
            "kill supervisor": (0, signal.SIGKILL),
            "kill forkserver": (1, signal.SIGKILL),
            "kill rank": (2, signal.SIGKILL),
            "segfault": (2, signal.SIGSEGV),
            "freeze rank": (2, signal.SIGSTOP),
            "kill loader": (3, signal.SIGKILL),
        }
        if kind in signals:
            if victim := self._one(signals[kind][0]):
                victim.send_signal(signals[kind][1])
            return bool(victim)
        if kind == "signal rank":
            self._wait_for_training()
            if victim := self._one(2):
                victim.terminate()
                if not self.lab:
                    self._relaunch()
            return bool(victim)
        if kind == "damage checkpoint":
            saved = sorted(project.run.glob("checkpoints/step-*"), key=lambda path: int(path.name[5:]))
            if len(saved) < 3 or any(not (path / "rank-0.json").stat().st_size for path in saved[1:]):
                return False
            (saved[-1] / "rank-0.json").write_text("")
            return self._strike("kill rank")
        if kind == "freeze launch":
            return self._freeze_launch()
        if kind == "cancel":
            project("cancel", project.run)
        elif self.lab:
            return self._strike_job(kind)
        elif kind == "signal all":
            for process in project.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.terminate()
        else:
            self.launcher.send_signal(signal.SIGKILL if kind == "kill launcher" else signal.SIGINT)
        self._relaunch()
        return True

    def _freeze_launch(self):
        frozen = FrozenLaunch(self.project, self.launcher)
        self.silenced.add(self.project.status()["attempts"])
        self._launch()
        self._wait_for_training()
        frozen.wake()
        return True

    def _silence(self, kind, node, job):
        """The node returns after seconds, or else once the run has gone on without it."""
        lab, restarts = self.lab, self.lab.job(job)["RestartCnt"]
        lab.cut_off(node) if kind == "cut off node" else lab.freeze(node)
        if kind == "stall node":
            time.sleep(self.chance.uniform(1, 10))
            return lab.bring_back(node)
        # Half the time, Slurm misses the node before our own supervisors do.
        if self.chance.random() < 0.5:
            with contextlib.suppress(TimeoutError):  # on one node, or while starting, nobody is left to notice
                wait_until(lambda: lab.job(job)["RestartCnt"] != restarts, "the requeue", 50)
        lost = self.project.status()["attempts"]
        self.silenced |= {lost, lost + 1} if kind == "cut off node" else {lost}  # that one may have restarted
        lab.mark_down(node)
        with contextlib.suppress(TimeoutError):  # after earlier exclusions, the job may need this very node
            wait_until(
                lambda: any(line["node"] != node and line["attempt"] > lost for line in self.project.trace()), "", 45
            )
        lab.bring_back(node)

    def _strike_job(self, kind):
        lab, job = self.lab, self.project.status()["job_id"]
        if lab.job(job)["State"] != "RUNNING":
            return False
        node = self.chance.choice(
            [node for node in NODES if node in lab.run("scontrol", "show", "hostnames", lab.job(job)["NodeList"])]
        )
        if kind == "flaky slurm":
            for command in ("squeue", "scontrol"):
                self.project.write(f".once-{command}", "")
        if kind in ("warn", "flaky slurm"):
            lab.run("scancel", "--signal=USR2", job, check=False)
        elif kind == "requeue":
            lab.run("scontrol", "requeue", job, check=False)
        elif kind == "time limit":
            lab.run("scontrol", "update", f"JobId={job}", "TimeLimit=1", check=False)
        elif kind == "preempt":
            self._wait_for_training()
            lab.preempt(self.project.trace()[-1]["node"])
        elif kind in SILENCES:
            self._silence(kind, node, job)
        else:
            lab.crash(node)
            lab.revive()
        return True
