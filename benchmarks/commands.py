"""What a user waits for at the prompt, beside Hydra's submitit plugin: python benchmarks/commands.py [peer|scale]"""

import json
import os
import shutil
import subprocess
import sys
import time

from harness import Lab, compare, median, scratch_project, timed, wait_until

CONFIG = "lr: 0.1\nx: 0\nname: run-${x}\n" + "".join(
    f"group{g}:\n" + "".join(f"  key{k}: {k}\n" for k in range(20)) for g in range(10)
)
APP = "import {0}\n\n@{0}.main(config_path='configs', config_name='config', version_base=None)\ndef main(cfg): pass\n\nif __name__ == '__main__': main()\n"
PLUGIN = ["theirs.py", "-m", "hydra/launcher=submitit_slurm", "+hydra.launcher.additional_parameters.hold=true"]
HELD = ["+slurm=mycluster", "+slurm.hold=true"]


def prepare(project):
    project.write("configs/config.yaml", CONFIG)
    project.write("theirs.py", APP.format("hydra"))
    project.write("ours.py", APP.format("hydra_launch"))
    project.write("job.py", "def main(cfg): pass")
    project.write("launch.py", "from hydra_launch.commands.cli import main; main()")


def plugin_seconds(project, points):
    """It prints no job id and never returns, so this ends when it has written the job's script under that id."""
    shutil.rmtree(project.path / "multirun", ignore_errors=True)
    began = time.perf_counter()
    process = project.start(*PLUGIN, f"x=range({points})", "hydra/hydra_logging=disabled", program=[sys.executable])
    while not any(project.path.glob("multirun/*/*/.submitit/*/*_submission.sh")):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.005 * min(points, 20))
    seconds = time.perf_counter() - began
    process.kill()
    project.lab.clear()
    return seconds


def our_seconds(project, *words, **options):
    seconds = timed(project, *words, **options)
    project.lab.clear()
    return seconds


def peer(lab):
    with scratch_project(lab) as project:
        prepare(project)
        theirs, python = median(lambda: plugin_seconds(project, 1), 7), [sys.executable]
        interfaces = {
            "hydra-launch": lambda: our_seconds(project, *HELD, "entry=job:main"),
            "launch.py": lambda: our_seconds(project, "launch.py", *HELD, "entry=job:main", program=python),
            "the decorator": lambda: our_seconds(project, "ours.py", *HELD, program=python),
            "a script": lambda: our_seconds(project, *HELD, "--", "job.py"),
        }
        for name, measure in interfaces.items():
            compare(f"command to job id, {name}", median(measure, 7), "the plugin", theirs)
        for points in (100, 1000):
            ours = median(
                lambda points=points: our_seconds(project, "-m", *HELD, "entry=job:main", f"x=range({points})")
            )
            compare(f"{points} points queued", ours, "the plugin", plugin_seconds(project, points))


def scale(lab):
    with scratch_project(lab) as project:
        prepare(project)
        for points in (1000, 10_000):
            folder, began = f"outputs/{points}", time.perf_counter()
            process = project.start("-m", *HELD, "entry=job:main", f"x=range({points})", f"output_dir={folder}")
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0, process.stdout.read()
            print(
                f"{points} points: queued in {time.perf_counter() - began:.2f} s with {usage.ru_maxrss / 1024:.0f} MB",
                end="",
            )
            print(f"; status {median(lambda folder=folder: timed(project, 'status', folder)):.2f} s", end="")
            print(f"; cancel {timed(project, 'cancel', folder):.2f} s", end="")
            wait_until(lambda: not lab.jobs(), "the cancellation")
            print(
                f"; resume {timed(project, 'resume', folder):.2f} s; report {timed(project, 'report', folder):.2f} s",
                flush=True,
            )
            lab.clear()
        print(
            f"a mistyped range refused in {timed(project, '-m', 'entry=job:main', 'x=range(10000000000)', status=2):.2f} s"
        )

    with scratch_project(lab) as project:
        project.train()
        small = median(lambda: timed(project, "status", project.run))
        with (project.run / "metrics.jsonl").open("a") as metrics:
            metrics.writelines(
                json.dumps({"step": step, **dict.fromkeys("abcdefghij", 1 / step)}) + "\n" for step in range(31, 10**6)
            )
        with (project.run / "logs/rank-0.log").open("a") as log:
            log.writelines(
                "a line of the log, as long as most are, with a number or two: 0.12345 67890\n"
                for _ in range(2 * 10**6)
            )
        large = {name: median(lambda name=name: timed(project, name, project.run)) for name in ("status", "report")}
        logs = timed(subprocess.run, [*project.program, "logs", project.run], stdout=subprocess.DEVNULL, check=True)
        print(
            f"status of a short run {small:.2f} s; with a million steps and a 150 MB log: status {large['status']:.2f} s, report {large['report']:.2f} s, logs {logs:.2f} s"
        )
        for number in range(1000):
            shutil.copytree(
                project.run,
                project.path / f"outputs/many/{number}",
                ignore=shutil.ignore_patterns("c*", "logs", "metrics*", "t*"),
            )
        print(f"status of 1,000 finished runs: {median(lambda: timed(project, 'status', 'outputs/many')):.2f} s")

    with scratch_project(lab) as project:
        prepare(project)
        project.write(".gitignore", "data/\noutputs/\n")
        for number in range(5000):
            project.write(f"src/part{number // 50}/module{number}.py", "value = 1\n" * 400)
        (project.path / "data").mkdir()
        for number in range(100_000):
            (project.path / f"data/{number}.jpg").touch()
        for words in (["init"], ["add", "."]):
            subprocess.run(["git", *words], cwd=project.path, check=True, capture_output=True)
        print(
            f"submitting 5,000 source files beside 100,000 ignored: {median(lambda: our_seconds(project, *HELD, 'entry=job:main')):.2f} s"
        )


if __name__ == "__main__":
    with Lab(40) as lab:
        for part in sys.argv[1:] or ["peer", "scale"]:
            {"peer": peer, "scale": scale}[part](lab)
