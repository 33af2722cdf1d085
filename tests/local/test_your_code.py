"""Code that users bring: its snapshot, Hydra apps, scripts and other libraries' trainers."""

import json

import pytest

from hydra_launch.errors import UsageError
from hydra_launch.runs import snapshot
from support.apps import APP
from support.lab import wait_until


def test_snapshot_past_its_limit_is_refused(project, monkeypatch):
    monkeypatch.chdir(project.path)
    with project.write("generated.py", "").open("w") as file:
        file.truncate(snapshot.MAX_BYTES + 1)
    with pytest.raises(UsageError, match="past the snapshot's limit"):
        snapshot.Sources.gather([project.path])


def test_hydra_app_with_yaml_sweeps_locally(project):
    project.write("app.py", APP)
    project.write(
        "conf/plain.yaml",
        "defaults: [{model: a}, _self_]\nresume: null\nrank: 8\nlogs: ${hydra:runtime.output_dir}/logs\nhydra: {job: {chdir: true}}",
    )
    for name in "ab":
        project.write(f"conf/model/{name}.yaml", f"name: {name}")
    project.python("app.py", "-m", "model=a,b")
    assert [status["result"] for status in json.loads(project.python("app.py", "status", "--json"))] == [
        [f"{{'name': '{name}'}}", 0, None, 8, 1, True] for name in "ab"
    ]


def test_hydra_app_whose_dataclass_is_made_in_a_function(project):
    project.write(
        "app.py",
        """
        import dataclasses, hydra_launch
        from hydra.core.config_store import ConfigStore

        ConfigStore.instance().store("made", dataclasses.make_dataclass("Made", [("lr", float, 0.1)]))

        @hydra_launch.main(config_name="made")
        def main(cfg):
            return cfg.lr

        main()
        """,
    )
    assert "Result: 2.0" in project.python("app.py", "lr=2")


def test_detectron2_style_main_runs_as_an_entry(project):
    project.write("configs/model.py", "train = dict(max_iter=1)")
    project.write(
        "tools/train_net.py",
        "def main(args): return [args.config_file, list(args.opts), args.resume, args.eval_only, args.num_gpus, args.machine_rank, args.dist_url]",
    )
    project(
        "entry=tools/train_net.py:main", "config_file=configs/model.py", "+train.max_iter=100", "output_dir=outputs/run"
    )
    file, *rest = project.status()["result"]
    assert file == str(project.run / "code/configs/model.py")
    assert rest == [["train.max_iter=100", f"train.output_dir='{project.run}'"], True, False, 1, 0, "env://"]


def test_script_that_handles_the_warning_gets_it_and_time_to_save(project):
    project.write(
        "job.py",
        """
        import signal, time
        signal.signal(signal.SIGUSR2, lambda *_: (time.sleep(1), print("saved"), exit(0)))
        open("ready", "w")
        time.sleep(1000)
        """,
    )
    launcher = project.start("output_dir=outputs/run", "--", "job.py")
    wait_until((project.path / "ready").exists, "the script")
    launcher.terminate()
    assert "saved" in project.finish(launcher, 143)


def test_variables_may_name_the_runs_folder(project):
    assert f"{project.run}/x\n" in project(
        "output_dir=outputs/run", "launch.env.X=${output_dir}/x", "--", "printenv", "X"
    )


def test_crashed_script_is_run_again_only_if_asked(project):
    project.write("job.sh", '#!/bin/sh\n[ "$TORCHELASTIC_RESTART_COUNT" = 1 ]').chmod(0o755)
    assert "exit status 1" in project("--", "./job.sh", status=1)
    assert "Completed" in project("launch.max_restarts=1", "--", "./job.sh")
