"""Code that users bring: its snapshot, Hydra apps, scripts and other libraries' trainers."""

import json
import os
import shutil
import subprocess

import pytest

from support.apps import APP
from support.lab import wait_until
from support.project import REPOSITORY


def git(project, *words):
    subprocess.run(
        ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *words],
        cwd=project.path,
        check=True,
        capture_output=True,
    )


@pytest.mark.parametrize("has_git", [True, False])
def test_every_attempt_runs_the_code_as_submitted(cluster, has_git):
    cluster.write(
        "src/pkg/train.py",
        """
        import pathlib, workload, tracked
        from pkg import untracked
        def main(cfg):
            workload.reach("here")
            beside = (pathlib.Path(__file__).parent / "table.npy").read_text()
            return [tracked.VALUE, untracked.VALUE, open("data/0.csv").read(), beside]
        """,
    )
    code = [
        cluster.write("tracked.py", "VALUE = 'old'"),
        cluster.write("src/pkg/__init__.py", ""),
        cluster.path / "src/pkg/train.py",
    ]
    cluster.write(".gitignore", "data/\n.env\nprivate.yaml\n")
    if has_git:
        git(cluster, "init")
        git(cluster, "add", ".")
        git(cluster, "commit", "-m", "first")
        cluster.write("src/private.yaml", "key: secret")
    cluster.write("tracked.py", "VALUE = 'uncommitted'")
    code.append(cluster.write("src/pkg/untracked.py", "VALUE = 'untracked'"))
    others = {
        ".env": "secret",
        "data/0.csv": "rows",
        "src/pkg/table.npy": "table",
        "env/pyvenv.cfg": "",
        "env/lib/big.py": "",
    }
    for name, text in others.items():
        cluster.write(name, text)
    # As an editable install does.
    job = cluster.submit(
        "entry=pkg.train:main",
        "+slurm.hold=true",
        "launch.max_restarts=1",
        CUES="raise@here",
        PYTHONPATH=str(cluster.path / "src"),
    )
    for file in code:
        file.write_text("broken(")
    cluster.lab.run("scontrol", "release", job)

    status = cluster.wait()
    assert (status["result"], status["attempts"]) == (["uncommitted", "untracked", "rows", "table"], 2)
    copied = {
        os.path.relpath(f"{folder}/{name}", cluster.run / "code")
        for folder, _, names in os.walk(cluster.run / "code")
        for name in names
        if not os.path.islink(f"{folder}/{name}")
    }
    assert {name for name in copied if "__pycache__" not in name} == {
        ".snapshot.json",
        "workload.py",
        *(str(file.relative_to(cluster.path)) for file in code),
    }
    assert (json.loads((cluster.run / "run.json").read_text())["git"] or {}).get("dirty") is (True if has_git else None)


def test_resolvers_are_evaluated_once_and_the_environment_on_the_node(cluster):
    cluster.write(
        "mine.yaml",
        "entry: resolving:main\nstamp: ${now:%f}\ndrawn: ${draw:}\ntoken: ${oc.env:TOKEN}\nnode: ${oc.env:SLURMD_NODENAME}",
    )
    cluster.write(
        "resolving.py",
        """
        import os, random, torch, workload
        from omegaconf import OmegaConf
        OmegaConf.register_new_resolver("draw", random.SystemRandom().random)
        def main(cfg):
            assert cfg.token == os.environ["TOKEN"] and cfg.slurm.jobid == os.environ["SLURM_JOB_ID"]
            workload.trace(values=[cfg.stamp, cfg.drawn], named=cfg.node)
            torch.distributed.barrier()
            workload.reach("here")
        """,
    )
    words = [
        "config_file=mine.yaml",
        "output_dir=outputs/run",
        "+slurm=mycluster",
        "num_machines=2",
        "launch.device=cpu",
        "launch.max_restarts=1",
    ]
    cluster(*words, "--wait", TOKEN="hunter2", CUES="raise@here:0")
    lines = cluster.trace(0) + cluster.trace(1)
    assert len(lines) == 4 and all(
        line["values"] == lines[0]["values"] and line["named"] == line["node"] for line in lines
    )
    assert not [path for path in cluster.run.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert "already completed" in cluster(*words)


def test_hydra_app_with_dataclasses_runs_on_slurm(cluster):
    cluster.write("tools/app.py", APP)
    (cluster.path / "tools/conf").mkdir()
    cluster.python(
        "tools/app.py",
        "-cn",
        "typed",
        "model.size=LARGE",
        "num_gpus=2",
        "+slurm=mycluster",
        "launch.device=cpu",
        "hydra.run.dir=outputs/run",
        "--wait",
    )
    assert cluster.status()["result"] == ["Model(size=<Size.LARGE: 2>, path=PosixPath('a'))", 42, "mine", 16, 2, False]
    assert "[app][INFO] - hello from 1" in cluster("logs", cluster.run, "--rank=1")
    assert (cluster.run / "app.log").read_text().endswith("hello from 0\n")
    assert "could not be converted to Integer" in cluster.python("tools/app.py", "-cn", "typed", "seed=x", status=2)


TORCHRUN_STYLE = """
    import os, signal, sys, time, hydra, torch.distributed as dist

    @hydra.main(version_base=None)
    def main(cfg):
        dist.init_process_group("gloo")
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        dist.barrier()
        print(cfg.word, dist.get_rank(), dist.get_world_size(), file=open(f"{cfg.folder}/starts", "a"), flush=True)
        time.sleep(0 if "SLURM_RESTART_COUNT" in os.environ else 1000)
        dist.destroy_process_group()

    main()
"""


def test_unchanged_script_gets_one_process_a_gpu_and_exit_0_when_stopped_is_not_completion(cluster):
    cluster.write("pkg/train.py", TORCHRUN_STYLE)
    arguments = ["-m", "pkg.train", "+word=${word}", "+folder='${output_dir}'", "hydra.run.dir=outputs/theirs"]
    cluster(
        "output_dir=outputs/run",
        "+slurm=mycluster",
        "num_machines=2",
        "slurm.partition=scavenge",
        "+word=hi",
        "--",
        *arguments,
    )
    cluster.write("pkg/train.py", "broken(")
    starts = cluster.run / "starts"
    wait_until(lambda: starts.exists() and len(starts.read_text().splitlines()) == 2, "both ranks")
    cluster.lab.preempt("node1")
    status = cluster.wait()
    assert (status["endings"], cluster.lab.job(status["job_id"])["RestartCnt"]) == (["preempted", "completed"], "1")
    assert sorted(starts.read_text().splitlines()) == ["hi 0 2"] * 2 + ["hi 1 2"] * 2
    assert status["steps_redone"] is None and "so it starts over unless" in cluster("logs", cluster.run)


COMMON = """
    import os, sys, time, torch, workload
    CALLBACK, FOLDER = sys.argv[1] == "callback", os.environ["HYDRA_LAUNCH_RUN_DIR"]
    DATA = [{"x": torch.full((2,), index / 50)} for index in range(40)]
    def note(step):
        workload.trace(step=step)
        time.sleep(0.15 * os.path.exists("slow"))
"""

LIGHTNING = """
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)
        def training_step(self, batch):
            note(self.global_step + 1)
            return self.layer(batch["x"]).square().mean()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    callback, checkpoint = ModelCheckpoint(FOLDER + "/own", every_n_train_steps=5, save_last=True), "last"
    if CALLBACK:
        from hydra_launch.callbacks.lightning import Resume
        callback = Resume()
        checkpoint = callback.checkpoint
    trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=10, callbacks=[callback], logger=False, default_root_dir=FOLDER, enable_checkpointing=not CALLBACK)
    trainer.fit(Net(), torch.utils.data.DataLoader(DATA, num_workers=1), ckpt_path=checkpoint)
"""

HUGGING_FACE = """
    import transformers
    from transformers.trainer_utils import get_last_checkpoint

    class Net(torch.nn.Linear):
        def forward(self, x):
            note(trainer.state.global_step + 1)
            return {"loss": super().forward(x).square().mean()}

    arguments = transformers.TrainingArguments(FOLDER, use_cpu=True, per_device_train_batch_size=1, num_train_epochs=10, save_steps=500 if CALLBACK else 7)
    callbacks, checkpoint = [], get_last_checkpoint(FOLDER)
    if CALLBACK:
        from hydra_launch.callbacks.huggingface import Resume
        callbacks = [Resume()]
        checkpoint = callbacks[0].checkpoint
    trainer = transformers.Trainer(Net(2, 1), arguments, train_dataset=DATA, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=checkpoint)
    torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize("mode", ["unchanged", "callback"])
@pytest.mark.parametrize("script", [LIGHTNING, HUGGING_FACE], ids=["lightning", "huggingface"])
def test_preempted_trainer_reaches_its_last_step(cluster, script, mode):
    cluster.write("job.py", COMMON + script)
    cluster.slow()
    cluster(
        "output_dir=outputs/run",
        "+slurm=mycluster",
        "num_gpus=2",
        "slurm.partition=scavenge",
        "launch.device=cpu",
        "--",
        "job.py",
        mode,
    )
    cluster.lab.preempt(cluster.wait_for_step(9)["node"])
    resumed_at = cluster.wait_for_step(1, attempt=2)["step"]
    cluster.slow(False)
    status = cluster.wait()
    assert (status["endings"], cluster.lab.job(status["job_id"])["RestartCnt"]) == (["preempted", "completed"], "1")
    assert resumed_at > 1 and cluster.steps()[-1] == 200
    assert len({line["pid"] for rank in (0, 1) for line in cluster.trace(rank) if line["attempt"] == 2}) == 2
    if mode == "callback":
        assert cluster.steps() == list(range(1, 201))


@pytest.mark.parametrize("kind", ["entry", "script"])
def test_job_that_waits_or_is_requeued_survives_an_upgrade(cluster, tmp_path, kind):
    installed = tmp_path / "site-packages"
    shutil.copytree(REPOSITORY / "hydra_launch", installed / "hydra_launch")
    for name in ("configs", "projects"):
        shutil.copytree(REPOSITORY / name, installed / "hydra_launch/bundled" / name)
    cluster.write("job.py", "import hydra_launch, workload\nworkload.main({})")
    code = ["entry=workload:main"] if kind == "entry" else ["--", "job.py"]
    held = ["output_dir=outputs/run", "launch.device=cpu", "+slurm=mycluster", "+slurm.hold=true"]
    cluster(*held, *code, CUES="stop@4", PYTHONPATH=str(installed))
    shutil.rmtree(installed)
    (installed / "hydra_launch").mkdir(parents=True)
    (installed / "hydra_launch/__init__.py").write_text("raise ImportError('all of this has moved')")

    cluster.lab.run("scontrol", "release", cluster.status()["job_id"])
    assert (cluster.wait()["endings"], cluster.steps()) == (["told to stop", "completed"], list(range(1, 31)))
