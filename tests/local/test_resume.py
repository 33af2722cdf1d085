"""Stopping and resuming on one machine."""

import json
import signal
import socket
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.lab import wait_until

STOPPED = 128 + signal.SIGTERM


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_resume_is_exact_from_an_epochs_middle_its_last_batch_and_its_first(project, undisturbed, ranks):
    # Each crash follows a save: after steps 4, 9, 10 and 21 of epochs of ten.
    project.train(
        f"num_gpus={ranks}",
        "launch.checkpoint_every=1",
        "+workers=fork",
        CUES="raise@5:0 raise@10:0 raise@11:0 raise@22:0",
    )
    result, metrics = project.outcome()
    assert (result, metrics) == undisturbed(ranks)
    assert (result["prologues"], result["epilogues"]) == (3, [0, 1, 2])
    assert project.status()["attempts"] == 5
    assert project.steps() == list(range(1, 31))


def test_one_signalled_rank_stops_all_at_one_step_and_the_same_command_continues(project, undisturbed):
    project.slow()
    assert "To continue: hydra-launch resume" in project.train("num_gpus=2", CUES="stop@3:1", status=STOPPED)
    status = project.status()
    assert status["state"] == "stopped"
    assert project.trace(0)[-1]["step"] == project.trace(1)[-1]["step"] == status["step"]
    assert f"step-{status['step']}" in project.checkpoints()

    project.slow(False)
    project.train("num_gpus=2")
    assert project.outcome() == undisturbed(2)
    assert project.steps() == list(range(1, 31))
    assert project.status()["steps_redone"] == 0


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_signal_to_every_process_still_saves_and_leaves_nothing(project, undisturbed, method):
    launcher = project.start_training(f"+workers={method}", "launch.checkpoint_every=1h", CUES="hold@4")
    project.wait_for_cue("hold-4-0")
    for number in (signal.SIGUSR2, signal.SIGTERM, signal.SIGTERM):
        for process in project.processes():
            process.send_signal(number)
    (project.run / "go").touch()
    output, _ = launcher.communicate(timeout=30)
    assert launcher.returncode > 128 and "Traceback" not in output, output
    assert project.checkpoints() == [f"step-{project.steps()[-1]}"]
    wait_until(lambda: not project.processes(), "every process to end", timeout=10)
    project.train("+workers=null", status=2)  # which is another config
    project("resume", project.run, "workers=null")
    assert project.outcome() == undisturbed()


@pytest.mark.parametrize("place", ["import", "restore"])
def test_signal_before_training_stops_at_once(project, place):
    # Rank 1 meanwhile waits in the rendezvous, or in a collective.
    launcher = project.start_training("num_gpus=2", CUES=f"hold@{place}:0")
    project.wait_for_cue(f"hold-{place}-0")
    launcher.terminate()
    project.finish(launcher, STOPPED)
    assert project.status()["endings"] == ["told to stop"]


@pytest.mark.parametrize(("place", "state"), [("5", "stopped"), ("epoch0", "stopped"), ("end", "completed")])
def test_signal_in_a_collective_an_evaluation_or_after_the_last_step_redoes_nothing(project, undisturbed, place, state):
    project.slow()
    launcher = project.start_training("num_gpus=2", CUES=f"hold@{place}:0")
    project.wait_for_cue(f"hold-{place}-0")
    launcher.terminate()
    wait_until(lambda: "told to stop" in (project.run / "progress.json").read_text(), "the notice")
    (project.run / "go").touch()
    project.finish(launcher, 0 if state == "completed" else STOPPED)
    assert project.status()["state"] == state
    project.slow(False)
    project("resume", project.run)
    assert project.outcome() == undisturbed(2)
    assert project.steps() == list(range(1, 31))


def test_ctrl_c_saves_and_a_second_one_kills(project):
    project.slow()
    launcher = project.start_training(CUES="hold@20")
    project.wait_for_step()
    launcher.send_signal(signal.SIGINT)
    project.finish(launcher, 130)
    assert project.checkpoints() == [f"step-{project.steps()[-1]}"]

    project.slow(False)
    launcher = project.start_training(CUES="hold@20")
    project.wait_for_cue("hold-20-0")
    launcher.send_signal(signal.SIGINT)
    wait_until(
        lambda: (
            json.loads((project.run / "progress.json").read_text())["number"] == 2
            and "cancelled" in (project.run / "progress.json").read_text()
        ),
        "the notice",
    )
    launcher.send_signal(signal.SIGINT)
    project.finish(launcher, 130)
    assert (project.status()["state"], project.status()["step"]) == ("cancelled", 19)


def test_launching_again_is_refused_while_live_free_once_gone_and_idle_once_done(project, undisturbed):
    launcher = project.start_training("launch.checkpoint_every=5", CUES="hold@12")
    project.wait_for_cue("hold-12-0")
    assert "is running already" in project.train(status=2)
    launcher.kill()
    launcher.wait()
    assert project.status()["state"] == "stopped"

    assert "lr: None -> 0.5" in project.train("+lr=0.5", status=2)
    project.train("launch.keep_checkpoints=1")
    assert project.outcome() == undisturbed()
    events = sorted(project.run.glob("events/*"))
    assert "already completed" in project.train()
    assert sorted(project.run.glob("events/*")) == events


def test_cancel_reaches_a_local_run(project):
    project.slow()
    launcher = project.start_training("+epochs=100")
    project.wait_for_step()
    project("cancel", project.run)
    project.finish(launcher, STOPPED)
    assert project.status()["state"] == "cancelled"
    assert f"step-{project.steps()[-1]}" in project.checkpoints()


def test_resume_extends_a_finished_run_as_if_it_had_been_longer(project, undisturbed):
    project.train("+epochs=2", "num_gpus=2")
    project("resume", project.run, "epochs=3")
    assert project.outcome() == undisturbed(2)
    assert any("epochs: 2 -> 3" in event.read_text() for event in project.run.glob("events/0*"))


def test_history_and_tensorboard_hold_each_step_once(project, undisturbed):
    project.train("launch.checkpoint_every=10", CUES="compute@16 kill@17")
    assert project.status()["steps_redone"] == 6
    assert project.outcome() == undisturbed()
    rows = [json.loads(line) for line in (project.run / "metrics.jsonl").read_text().splitlines()]
    curve = EventAccumulator(str(project.run / "tensorboard")).Reload().Scalars("loss")
    assert [point.step for point in curve] == [row["step"] for row in rows] == list(range(1, 31))
    assert [point.value for point in curve] == [row["loss"] for row in rows]


def test_wandb_keeps_one_run_id_unless_the_user_has_one(project):
    project.write("job.py", "import os; print('id', os.environ['WANDB_RUN_ID'], os.environ['WANDB_RESUME']); exit(1)")
    output = project("launch.max_restarts=1", "--", "job.py", status=1)
    first, second = (line for line in output.splitlines() if line.startswith("id "))
    assert first == second and first.endswith(" allow")
    assert first not in project("--", "job.py", status=1)
    assert "id mine" in project("--", "job.py", status=1, WANDB_RUN_ID="mine")


def test_machines_without_slurm_meet_at_dist_url(project, undisturbed):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        url = f"dist_url=tcp://127.0.0.1:{probe.getsockname()[1]}"
    words = ["entry=workload:main", "launch.device=cpu", "launch.checkpoint_every=5", "num_machines=2", url]
    machines = [project.start(*words, f"machine_rank={rank}", CUES="kill@8:1") for rank in (1, 0)]
    for machine in machines:
        project.finish(machine)
    (status,) = project.statuses()
    assert (status["result"], status["attempts"]) == (undisturbed(2)[0], 2)


def test_a_terminal_gets_a_progress_bar(project):
    project.slow()
    spawn = [sys.executable, "-c", "import pty, sys; sys.exit(pty.spawn(sys.argv[1:]))", *project.program]
    output = project.train(program=spawn, TERM="xterm", COLUMNS="100")
    assert "━" in output and "/30" in output and "loss=" in output
