"""Helper processes, signal handlers and shell scripts, when the run must stop."""

import pytest

from support.stops import PRELUDE, stop

HELPERS = """
    import multiprocessing

    def echo(connection):
        while True:
            connection.send(connection.recv())

    def graceful(ready):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        ready.set()
        time.sleep(1000)

    class EndsItsChild(torch.utils.data.Dataset):
        def __len__(self): return 1
        def __getitem__(self, index):
            child = subprocess.Popen(["sleep", "1000"])
            child.terminate()
            return child.wait(30) < 0 and subprocess.call(["timeout", "0.1", "sleep", "30"]) == 124

    def main(cfg):
        signal.signal(signal.SIGTERM, lambda *_: (print("own handler after", sorted(os.listdir(run.dir / "checkpoints"))[-1]), sys.exit()))
        run, context = hydra_launch.current(), multiprocessing.get_context(cfg.method)
        assert all(torch.utils.data.DataLoader(EndsItsChild(), num_workers=1, multiprocessing_context=context))
        (polite := context.Process(target=graceful, args=[ready := context.Event()])).start()
        ready.wait(), polite.terminate(), polite.join()
        assert polite.exitcode == 7

        ours, theirs = context.Pipe()
        context.Process(target=echo, args=[theirs], daemon=True).start()
        theirs.close()
        cat = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        for step in run.steps(range(1, 99)):
            pause(step == 3)
            ours.send(step), cat.stdin.write(b"x")
            assert (ours.recv(), cat.stdout.read(1)) == (step, b"x")
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_helpers_outlive_the_signal_but_not_their_parents_will_and_own_handlers_run(project, method):
    project.write("job.py", PRELUDE + HELPERS)
    assert "own handler after step-3" in stop(project, "entry=job:main", f"+method={method}")
    assert project.checkpoints() == ["step-3"] and not project.processes()


def test_stop_that_did_not_save_says_so(project):
    body = "\n    def main(cfg):\n        for step in hydra_launch.current().steps(range(1, 99)):\n            pause(step == 6)\n            assert step < 6"
    project.write("job.py", PRELUDE + body)
    said = "The stop did not save, so the steps after 4 are lost."
    assert said in stop(project, "entry=job:main", "launch.checkpoint_every=4") and said in project(
        "status", project.run
    )


SAVES_SLOWLY = """
    import os, signal, time
    asked = []
    for number in (signal.SIGUSR2, signal.SIGTERM):
        signal.signal(number, lambda *_: asked.append(1))
    open("ready", "w").close()
    while not asked:
        time.sleep(0.05)
    time.sleep(2)
    open("saved", "w").close()
"""


@pytest.mark.parametrize("everyone", [False, True], ids=["the launcher is signalled", "all are"])
def test_child_of_a_shell_script_gets_the_signal_and_time_to_save(project, everyone):
    project.write("child.py", SAVES_SLOWLY)
    project.write("train.sh", 'sleep 1000 &\nbash -c "$PYTHON child.py; touch went-on" | tee log\ntouch went-on\n')
    stop(
        project,
        "--",
        "bash",
        "train.sh",
        everyone=everyone,
        PYTHON=project.program[0].replace("hydra-launch", "python"),
    )
    assert (project.path / "saved").exists() and not (project.path / "went-on").exists()
