"""A user's project folder, driven through the real command line."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil

from support.lab import wait_until

REPOSITORY = Path(__file__).resolve().parents[2]
WORKLOAD = ["entry=workload:main", "launch.device=cpu"]


def descendants(process):
    try:
        return psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    except psutil.NoSuchProcess:
        return []


class Project:
    def __init__(self, path, lab=None):
        self.path, self.lab = path, lab
        self.run = path / "outputs" / "run"
        self.program = [str(Path(sys.executable).with_name("hydra-launch"))]
        self._started = []
        path.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(__file__).with_name("workload.py"), path)
        outside = {
            name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH", "PYTEST"))
        }
        # Without a lab, Slurm's commands are pointed at nothing, never at the machine's own cluster.
        conf = lab.conf if lab else os.devnull
        self.env = outside | {"SLURM_CONF": str(conf), "OMP_NUM_THREADS": "1", "XDG_CONFIG_HOME": str(path / ".config")}
        # Tests train on CPUs, however many GPUs the machine has, unless they ask for them. W&B stays offline.
        self.env |= {"CUDA_VISIBLE_DEVICES": "", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}

    def write(self, name, text):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text))
        return file

    def start(self, *words, program=None, **env):
        process = subprocess.Popen(
            [*(program or self.program), *map(str, words)],
            cwd=self.path,
            env=self.env | env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._started.append(process)
        return process

    def finish(self, process, status=0):
        output, _ = process.communicate(timeout=240)
        assert process.returncode == status, output
        return output

    def __call__(self, *words, status=0, program=None, **env):
        return self.finish(self.start(*words, program=program, **env), status)

    def python(self, *words, **options):
        return self(*words, program=[sys.executable], **options)

    def train(self, *overrides, **options):
        return self(*WORKLOAD, f"output_dir='{self.run}'", *overrides, **options)

    def start_training(self, *overrides, **env):
        return self.start(*WORKLOAD, f"output_dir='{self.run}'", *overrides, **env)

    def submit(self, *overrides, **options):
        """Returns the job's id."""
        self.train("+slurm=mycluster", *overrides, **options)
        return self.status()["job_id"]

    def statuses(self, *words):
        return json.loads(self("status", "--json", *words))

    def status(self, run=None):
        (status,) = self.statuses(run or self.run)
        return status

    def wait(self, run=None):
        """The status, once nothing runs or waits."""
        self("logs", "--follow", run or self.run)
        return self.status(run)

    def trace(self, rank=0, run=None):
        file = (run or self.run) / f"trace-{rank}"
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    def steps(self, run=None):
        return [line["step"] for line in self.trace(0, run)]

    def wait_for_step(self, step=3, attempt=1, run=None):
        """Returns rank 0's line of the trace, once that attempt has taken so many steps."""
        return wait_until(
            lambda: [t for t in self.trace(0, run) if t["attempt"] == attempt][step - 1 :], f"attempt {attempt}"
        )[0]

    def wait_for_cue(self, name):
        wait_until((self.run / f"cue-{name}").exists, name)

    def slow(self, slow=True):
        (self.path / "slow").touch() if slow else (self.path / "slow").unlink()

    def outcome(self, run=None):
        """What must be bit for bit the same as in an undisturbed run."""
        status = self.status(run)
        assert status["state"] == "completed", status
        return status["result"], ((run or self.run) / "metrics.jsonl").read_text()

    def checkpoints(self):
        return sorted(path.name for path in (self.run / "checkpoints").iterdir())

    def contents(self):
        """All that the launcher keeps of the run. Logs, and what the workload writes itself, are left out."""
        theirs = ("logs", "slurm", "code", ".rendezvous", "trace-", "cue-")
        paths = [path for path in self.run.rglob("*") if not str(path.relative_to(self.run)).startswith(theirs)]
        return {str(path.relative_to(self.run)): path.is_file() and path.read_bytes() for path in paths}

    def edit_launch(self, **fields):
        """Changes what the latest launch recorded of itself, so that it seems to be dead or on another host."""
        events = {file: json.loads(file.read_text()) for file in sorted(self.run.glob("events/0*.json"))}
        file, event = [(file, event) for file, event in events.items() if event["kind"] == "launched"][-1]
        file.write_text(json.dumps(event | {"launch": event["launch"] | fields}))

    def processes(self):
        """Whatever still runs that a command of this project started."""
        found = []
        for process in psutil.process_iter(["environ", "status"]):
            ours = (process.info["environ"] or {}).get("XDG_CONFIG_HOME") == self.env["XDG_CONFIG_HOME"]
            if ours and process.info["status"] != psutil.STATUS_ZOMBIE:
                found.append(process)
        return found

    def supervisors(self):
        """Those of Slurm jobs, by rank."""
        found = [
            p for p in self.processes() if p.name().startswith("python") and "submitit_main" in " ".join(p.cmdline())
        ]
        return sorted(found, key=lambda process: int(process.environ()["SLURM_PROCID"]))

    def shim(self, command, script):
        """Puts a script ahead of one of Slurm's commands, which it finds in $REAL. $ONCE is a path for it to mark."""
        header = f"#!/bin/bash\nREAL={shutil.which(command)} ONCE='{self.path}/.once-{command}'\n"
        self.write(f".bin/{command}", header + textwrap.dedent(script)).chmod(0o755)
        self.env["PATH"] = f"{self.path}/.bin:{self.env['PATH']}"

    def close(self):
        for process in self._started:
            for descendant in descendants(process):  # a frozen forkserver would hold the pipe open
                with contextlib.suppress(psutil.NoSuchProcess):
                    descendant.resume()
            process.kill()
            process.communicate()
