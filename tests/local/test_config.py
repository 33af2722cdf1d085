"""Composition, times, names and frozen values, without starting anything."""

import os
import sys

import pytest


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["+slurm=myclustr"], "no Slurm profile 'myclustr'. Found: mycluster."),
        (["+slurn=mycluster"], "typo of 'slurm'"),
        (["slurm.partition=main"], "Add +slurm=PROFILE"),
        (["optim.lrr=1"], "Did you mean 'optim.lr'?"),
        (["+launch.devise=cpu"], "Did you mean 'device'?"),
        (["optim.lr=1,2"], "add -m"),
        (["entry=nowhere:main"], "there is no module 'nowhere'"),
        (["entry=workload:mian"], "Did you mean 'main'?"),
        (["--", "worklod.py"], "Did you mean 'workload.py'?"),
        (["--", "workload.py", "${lr}"], "names no key"),
        (["num_gpus=3"], "this machine shows 2"),
        (["num_machines=2"], "dist_url=tcp://HOST:PORT"),
        (["launch.init_from=nowhere"], "is not a run, a checkpoint or a file"),
        (["config_file=nowhere.yaml"], "does not exist"),
        (["launch.env.KEY=${oc.env:NO_SUCH}"], "launch.env.KEY: "),
        (["entry=workload:fail"], "must take the config"),
        (["--", "workload.py", "+slurm=mycluster"], "goes before --"),
        (["export", ".", "model.pt"], "model.safetensors"),
        (["stauts"], "Did you mean 'status'?"),
        (["status", "nowhere"], "neither a folder nor a job id"),
        (["--wiat"], "unrecognized arguments"),
    ],
)
def test_mistake_gets_one_message_and_leaves_no_folder(project, words, message):
    output = project(*words, status=2, CUDA_VISIBLE_DEVICES="0,1")
    assert output.startswith("error: ") and message in output and "Traceback" not in output
    assert not (project.path / "outputs").exists()


def test_without_slurm_submitting_is_refused_and_a_dry_run_works(project):
    path = os.path.dirname(sys.executable)
    assert "sbatch is not on PATH" in project("+slurm=mycluster", status=2, PATH=path)
    assert "#SBATCH --gres=gpu:8" in project("+slurm=mycluster", "num_gpus=8", "--dry-run", PATH=path)
    assert not (project.path / "outputs").exists()


def test_terminal_that_lacks_a_letter_gets_its_escape(project):
    assert r"caf\xe9" in project("+slurm=mycluster", "slurm.comment=café", "--dry-run", PYTHONIOENCODING="ascii")


def test_folder_with_files_of_its_own_is_not_taken_over(project):
    project.write("results/metrics.jsonl", "precious")
    assert "has a metrics.jsonl of its own" in project("output_dir=results", status=2)


def test_help_cfg_and_completion(project):
    assert all(
        words in project("--help") for words in ("--dry-run", "project=classify | lm | seq2seq", "keep_checkpoints")
    )
    assert project("--cfg", "job", "-p", "optim.lr", "optim.lr=7").strip() == "7"
    assert "project/classify" in project("--info", "defaults")
    script = 'eval "$("$0" -sc)"; complete -p hydra-launch'
    assert "-sc query" in project(program=["bash", "-c", script, *project.program])
    lines = {"res": "resume ", "optim.wa": "optim.warmup_steps=", "project=su": "superres ", "status --j": "--json "}
    for line, expected in lines.items():
        assert project("-sc", "query", COMP_LINE=f"hydra-launch {line}").splitlines()[0] == expected
