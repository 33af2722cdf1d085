"""Crashes, hangs and damaged checkpoints on one machine."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from support.lab import wait_until
from support.needs import need


def test_passing_faults_are_retried_in_place_and_the_first_to_fail_is_named(project, undisturbed):
    cues = "raise@restore:1 thread@4:2 kill@9:1 segfault@14:2 exit@19:1 raise@end:0"
    output = project.train("num_gpus=3", "launch.checkpoint_every=2", CUES=cues)
    assert project.outcome() == undisturbed(3)
    node = socket.gethostname()
    assert [line.partition(": ")[2] for line in output.splitlines() if "Restarting in place" in line] == [
        f"rank 1 on {node}: exception: ValueError: boom on rank 1. Restarting in place.",
        f"rank 2 on {node}: exception: ValueError: boom on rank 2. Restarting in place.",
        f"rank 1 on {node}: signal: killed by SIGKILL. Restarting in place.",
        f"rank 2 on {node}: signal: killed by SIGSEGV. Restarting in place.",
        f"rank 1 on {node}: exception: exit status 3. Restarting in place.",
        f"rank 0 on {node}: exception: ValueError: boom on rank 0. Restarting in place.",
    ]


def test_step_of_a_fault_is_known_however_long_the_ranks_take_to_go(project):
    launcher = project.start_training("launch.max_restarts=0", CUES="hold@4 raise@4")
    project.wait_for_cue("hold-4-0")
    (forkserver,) = psutil.Process(launcher.pid).children()
    forkserver.suspend()
    (project.run / "go").touch()
    project.wait_for_cue("raise-4-0")
    time.sleep(1.5)  # longer than the supervisor's tick
    forkserver.resume()
    assert "ended at step 3" in project.finish(launcher, 1)


def test_lasting_fault_fails_after_a_few_tries_with_its_traceback(project):
    output = project.train("num_gpus=2", "launch.checkpoint_every=5", CUES="raise@8:1*", status=1)
    status = project.status()
    assert (status["state"], status["attempts"]) == ("failed", 4)
    assert "rank 1" in status["error"] and "boom" in status["error"]
    for text in (output, project("status", project.run), project("logs", project.run)):
        assert 'raise ValueError(f"boom on rank {RANK}")' in text


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import no_such_module\ndef main(cfg): pass", "No module named 'no_such_module'"),
        ("import os\nassert os.environ['RANK'] == '0', 'at import'\ndef main(cfg): pass", "rank 1"),
        ("def main(cfg): cfg.typo", "Key 'typo' is not in struct. Add it with +typo="),
    ],
)
def test_mistake_in_imports_or_config_is_not_retried(project, code, words):
    project.write("broken.py", code)
    project("entry=broken:main", "num_gpus=2", "output_dir=outputs/run", status=1)
    assert words in project.status()["error"]
    assert project.status()["attempts"] == 1


def test_run_that_failed_before_any_checkpoint_takes_the_mended_code(project):
    project.write("job.py", "exit(1)")
    project("output_dir=outputs/run", "--", "job.py", status=1)
    project.write("job.py", "print('mended')")
    assert "mended" in project("resume", project.run)


def test_run_that_failed_after_saving_by_its_own_means_keeps_its_code(project):
    project.write(
        "job.py",
        """
        from hydra_launch.callbacks.library_loop import LibraryLoop
        loop = LibraryLoop()
        loop.begin(0, 0, 1, total_steps=None)
        loop.wants_save(1), loop.saved(1)
        exit("as submitted")
        """,
    )
    project("output_dir=outputs/run", "--", "job.py", status=1)
    project.write("job.py", "exit('edited')")
    project("resume", project.run, status=1)
    assert (project.run / "logs/rank-0.log").read_text().splitlines() == ["as submitted"] * project.status()["attempts"]
    assert project.status()["attempts"] >= 2


def test_thread_that_outlives_the_entry_does_not_hold_the_gpus(project):
    project.write(
        "busy.py", "import threading\ndef main(cfg): threading.Thread(target=exec, args=['while 1: pass']).start()"
    )
    assert "Completed" in project("entry=busy:main", "launch.hang_timeout=3s")


@pytest.fixture
def memory_limit():
    """A command prefix that runs under a real limit of 1 GB."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    mount, limit = ("memory", "memory.limit_in_bytes") if "memory" in own else ("", "memory.max")
    group = Path("/sys/fs/cgroup", mount, own[mount].lstrip("/"), f"hydra-launch-test-{os.getpid()}")
    try:
        group.mkdir()
        (group / limit).write_text(str(2**30))
    except OSError as error:
        need("a memory limit", f"cannot make a memory cgroup: {error}")
    yield ["sh", "-c", f'echo $$ > {group}/cgroup.procs; exec "$@"', "-"]
    wait_until(lambda: not (group / "cgroup.procs").read_text(), "the group to empty")
    group.rmdir()


def test_rank_killed_for_memory_is_named_as_such(project, undisturbed, memory_limit):
    output = project.train(
        "num_gpus=2", "launch.checkpoint_every=5", CUES="hog@8:1", program=[*memory_limit, *project.program]
    )
    assert f"rank 1 on {socket.gethostname()}: out of memory" in output
    assert project.outcome() == undisturbed(2)


def test_saving_is_not_what_runs_a_job_out_of_memory(project, memory_limit):
    project.write(
        "large.py",
        """
        import torch, hydra_launch

        def main(cfg):
            run, weights = hydra_launch.current(), torch.ones(130_000_000)
            run.track(weights=weights)
            for _ in run.steps(range(2)):
                weights += 1
        """,
    )
    project(
        "entry=large:main",
        "output_dir=outputs/run",
        "launch.checkpoint_every=1",
        program=[*memory_limit, *project.program],
    )
    assert (project.status()["attempts"], project.checkpoints()) == (1, ["step-1", "step-2"])


def test_hung_rank_is_named_every_stack_is_logged_and_the_run_restarts(project, undisturbed):
    output = project.train("num_gpus=2", "launch.checkpoint_every=5", "launch.hang_timeout=4s", CUES="hang@8:1")
    assert f"rank 1 on {socket.gethostname()}: hang: stuck in <lambda> (workload.py" in output
    for rank in (0, 1):
        assert "in main" in (project.run / f"logs/rank-{rank}.log").read_text().partition("Current thread")[2]
    assert project.outcome() == undisturbed(2)


def test_hung_dataloader_worker_is_a_hang(project, undisturbed):
    project.train("+workers=fork", "launch.hang_timeout=7s", CUES="hang@sample7")
    assert project.status()["endings"] == ["hang", "completed"]
    assert project.outcome() == undisturbed()


def test_long_work_on_rank_zero_alone_is_no_hang(project):
    project.train("num_gpus=2", "launch.hang_timeout=3s", CUES="compute@epoch0:0 compute@end:0")
    assert project.status()["endings"] == ["completed"]


def test_work_in_a_child_process_is_no_hang(project):
    project.write(
        "compiling.py",
        """
        import subprocess, sys
        def main(cfg):
            subprocess.run([sys.executable, "-c", "import time; end = time.time() + 9\\nwhile time.time() < end: pass"])
        """,
    )
    project("entry=compiling:main", "output_dir=outputs/run", "launch.hang_timeout=5s")
    assert project.status()["endings"] == ["completed"]


def test_slow_import_of_torch_is_no_hang(project):
    project.write(
        "site/sitecustomize.py",
        """
        import sys, time
        if "forkserver" in " ".join(sys.orig_argv):
            time.sleep(6)
        """,
    )
    project.train("launch.hang_timeout=3s", PYTHONPATH=str(project.path / "site"))
    assert project.status()["endings"] == ["completed"]


def test_ranks_that_never_arrive_are_named(project):
    output = project.train(
        "num_gpus=3", "launch.hang_timeout=3s", "launch.max_restarts=0", CUES="hang@import:2", status=1
    )
    assert "rank 2 never arrived" in output and "Failed: rank 2" in output


@pytest.mark.parametrize("victim", ["launcher", "forkserver"])
def test_no_process_outlives_its_run(project, victim):
    project.write(
        "spawner.py",
        """
        import os, subprocess, workload
        def main(cfg):
            if workload.ATTEMPT == 1:
                subprocess.run("setsid sleep 1000 &", shell=True)
            return workload.main(cfg)
        """,
    )
    launcher = project.start_training("entry=spawner:main", "num_gpus=2", "+workers=fork", CUES="hold@4")
    project.wait_for_cue("hold-4-0")
    assert sum(process.name() == "sleep" for process in project.processes()) == 2
    if victim == "launcher":
        launcher.kill()
    else:
        psutil.Process(launcher.pid).children()[0].kill()
        (project.run / "go").touch()
        project.finish(launcher)
    wait_until(lambda: not project.processes(), "every process to end", timeout=20)


def test_local_run_listens_on_loopback_only(project):
    project.start_training("num_gpus=2", CUES="hold@4")
    project.wait_for_cue("hold-4-0")
    listening = [c.laddr.ip for p in project.processes() for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert listening and set(listening) == {"127.0.0.1"}


def test_kill_at_any_moment_of_a_save_leaves_the_last_whole_checkpoint(project, undisturbed):
    project.write(
        "unlucky.py",
        """
        import os, signal, threading, workload

        # Each attempt dies one file operation later than the one before.
        left, real = [workload.ATTEMPT], {name: getattr(os, name) for name in ("fsync", "rename", "rmdir")}
        def wrap(name):
            def call(*arguments, **options):
                if threading.current_thread().name == "checkpoint":
                    left[0] -= 1
                    if not left[0] and workload.ATTEMPT <= 10:
                        os.kill(os.getpid(), signal.SIGKILL)
                return real[name](*arguments, **options)
            return call
        for name in real:
            setattr(os, name, wrap(name))
        main = workload.main
        """,
    )
    project.train("entry=unlucky:main", "launch.checkpoint_every=1", "launch.max_restarts=20")
    assert project.status()["endings"] == ["signal"] * 10 + ["completed"]
    assert project.outcome() == undisturbed()
    assert project.checkpoints() == ["best-20", "step-29", "step-30"]


def flip_a_byte(file):
    data = bytearray(file.read_bytes())
    data[-5] ^= 1
    file.write_bytes(data)


def test_damaged_checkpoints_are_passed_over_and_never_all_in_silence(project, undisturbed):
    options = ["num_gpus=2", "launch.checkpoint_every=4", "launch.keep_checkpoints=4"]
    project.train(*options, "launch.max_restarts=0", CUES="raise@18:0", status=1)
    folder = project.run / "checkpoints"
    flip_a_byte(folder / "step-16/rank-1.safetensors")
    (folder / "step-12/rank-0.json").unlink()
    flip_a_byte(folder / "step-8/manifest.json")
    flip_a_byte(folder / "step-4/rank-0.safetensors")
    assert "every checkpoint is damaged" in project.train(*options, status=1)

    flip_a_byte(folder / "step-4/rank-0.safetensors")
    output = project.train(*options)
    assert "passing over the damaged checkpoint step-16 (rank-1.safetensors" in output
    assert "Resuming from step 4" in output
    assert project.outcome() == undisturbed(2)


def test_full_disk_is_reported_and_the_last_checkpoint_survives(project, undisturbed):
    need("a small disk", None if sys.platform == "linux" and not os.geteuid() else "mounting a small disk needs root")
    launcher = project.start_training("launch.checkpoint_every=4", "launch.max_restarts=0", CUES="hold@restore hold@10")
    project.wait_for_cue("hold-restore-0")
    disk = project.run / "checkpoints"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], check=True)
    try:
        launcher.send_signal(signal.SIGTERM)
        project.finish(launcher, 143)
        launcher = project.start_training("launch.checkpoint_every=4", "launch.max_restarts=0", CUES="hold@10")
        project.wait_for_cue("hold-10-0")
        wait_until((disk / "step-8").exists, "the save")
        subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler"], capture_output=True)
        (project.run / "go").touch()
        output = project.finish(launcher, 1)
        assert "warning: step-12 was not saved" in output and "No space left" in project.status()["error"]
        (disk / "filler").unlink()
        assert "Resuming from step 8" in project("resume", project.run)
        assert project.outcome() == undisturbed()
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_store_and_ranks_may_open_as_many_files_as_is_allowed(project):
    project.write(
        "job.py",
        "import psutil\ndef main(cfg):\n    return [p.rlimit(psutil.RLIMIT_NOFILE) for p in psutil.Process().parent().children()]",
    )
    limited = ["bash", "-c", 'ulimit -Sn 128; exec "$@"', "-", *project.program]
    project.train("entry=job:main", program=limited)
    limits = project.status()["result"]
    assert len(limits) >= 2 and all(soft == hard for soft, hard in limits)
