"""What counts as having completed, and what is tried again."""

import pytest

from support.lab import wait_until

STOPPED = 143


def stop_when_ready(project, *words, status, **options):
    """Sends TERM once the code has touched `ready`, and has it go on once the notice is out."""
    launcher = project.start("output_dir=outputs/run", "launch.device=cpu", *words, **options)
    wait_until((project.path / "ready").exists, "the code")
    launcher.terminate()
    progress = project.run / "progress.json"
    wait_until(lambda: progress.exists() and "told to stop" in progress.read_text(), "the notice")
    project.write("go", "")
    project.finish(launcher, status)
    return project.status()


PRELUDE = """
    import os, signal, sys, time, hydra_launch

    def pause():
        open("ready", "w").close()
        while not os.path.exists("go"):
            time.sleep(0.02)
"""

CODE = {
    "puts its handler back": """
    def main(cfg=None):
        before = signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        try:
            pause()
            time.sleep(1000)
        finally:
            signal.signal(signal.SIGTERM, before)
    """,
    "ignores the signal": """
    def main(cfg=None):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        pause()
    """,
    "leaves its loop when told": """
    def main(cfg=None):
        for step in hydra_launch.current().steps(range(100)):
            if step == 3:
                pause()
                break
    """,
    "leaves epochs of its own on a handler's flag": """
    def main(cfg=None):
        for epoch in range(100):
            for step in hydra_launch.current().steps(range(3)):
                signal.signal(signal.SIGTERM, lambda *_: None)
            return pause()
    """,
    "is in its last step": """
    def main(cfg=None):
        for step in hydra_launch.current().steps(range(4)):
            if step == 3:
                pause()
    """,
    "evaluates after stopping early": """
    def main(cfg=None):
        run = hydra_launch.current()
        for epoch in run.epochs(100):
            for step in run.steps(range(3)):
                pass
            break
        pause()
    """,
}


@pytest.mark.parametrize(
    ("code", "kind", "state"),
    [
        ("puts its handler back", "entry", "stopped"),
        ("ignores the signal", "entry", "stopped"),
        ("leaves its loop when told", "entry", "stopped"),
        ("leaves epochs of its own on a handler's flag", "script", "stopped"),
        ("is in its last step", "script", "completed"),
        ("evaluates after stopping early", "script", "completed"),
    ],
)
def test_code_that_exits_with_0_after_a_notice_has_completed_only_if_its_loops_were_through(project, code, kind, state):
    project.write("job.py", PRELUDE + CODE[code] + "\n    if __name__ == '__main__':\n        main()")
    words = ["entry=job:main"] if kind == "entry" else ["--", "job.py"]
    assert stop_when_ready(project, *words, status=0 if state == "completed" else STOPPED)["state"] == state


LIGHTNING_APP = """
    @hydra_launch.main(version_base=None)
    def main(cfg):
        import lightning, torch
        from hydra_launch.callbacks.lightning import Resume

        class Net(lightning.LightningModule):
            def training_step(self, batch):
                if cfg.at == "step":
                    pause()
                return self.layer(batch).mean()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.01)
            def on_train_epoch_end(self):
                pause()

        net = Net()
        net.layer = torch.nn.Linear(4, 1)
        callbacks, epochs = ([], 100_000) if cfg.at == "step" else ([Resume()], 1)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=callbacks, logger=False, enable_checkpointing=False)
        trainer.fit(net, torch.ones(4, 2, 4))

    main()
"""


@pytest.mark.parametrize(("at", "status", "state"), [("step", STOPPED, "stopped"), ("end", 0, "completed")])
def test_lightning_app_has_completed_only_if_it_reached_its_end(project, at, status, state):
    project.write("app.py", PRELUDE + LIGHTNING_APP)
    program = [project.program[0].replace("hydra-launch", "python"), "app.py"]
    assert stop_when_ready(project, f"+at={at}", program=program, status=status)["state"] == state


@pytest.mark.parametrize("kind", ["entry", "script"])
def test_import_that_fails_once_on_a_later_attempt_is_tried_again(project, kind):
    project.write(
        "job.py",
        PRELUDE
        + """
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
        raise ImportError("libtorch_cpu.so: cannot open shared object file: Stale file handle")

    def main(cfg=None):
        pause()
        time.sleep(1000 * (os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"))

    if __name__ == "__main__":
        main()
    """,
    )
    stop_when_ready(project, *(["entry=job:main"] if kind == "entry" else ["--", "job.py"]), status=STOPPED)
    project("resume", project.run)
    assert project.status()["endings"] == ["told to stop", "exception", "completed"]


def test_cuda_error_in_a_restore_is_tried_again(project):
    project.write(
        "job.py",
        """
        import torch, hydra_launch, workload

        class Flaky:
            def state_dict(self): return {}
            def load_state_dict(self, state):
                if workload.ATTEMPT == 2:
                    raise torch.AcceleratorError("CUDA error: unspecified launch failure")

        def main(cfg):
            run = hydra_launch.current()
            run.track(flaky=Flaky())
            for _ in run.steps(range(cfg.steps)):
                pass
        """,
    )
    project.train("entry=job:main", "+steps=2")
    project("resume", project.run, "steps=4")  # a change, so that no earlier attempt vouches for the code
    assert project.status()["endings"] == ["completed", "exception", "completed"]


def test_code_that_cannot_resume_is_trained_once_unless_asked(project):
    project.write(
        "job.py",
        "def main(cfg):\n    print('x', file=open('trainings', 'a'), flush=True)\n    raise ValueError('late')",
    )
    assert "launch.max_restarts" in project.train("entry=job:main", status=1)
    assert (project.path / "trainings").read_text() == "x\n"

    output = project("resume", project.run, "launch.max_restarts=1", status=1)
    assert (project.path / "trainings").read_text() == "x\n" * 3
    assert "Restarting in place. The code uses neither Run nor a callback, so it starts over" in output
    assert project.status()["steps_redone"] is None
    assert "unknown how many redone" in project("status", project.run)
