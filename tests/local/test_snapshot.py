"""The snapshot is what runs, and secrets reach nobody but the code."""

import stat
import subprocess

import pytest

FINDS_ITS_ROOT = {
    "by rootutils": "import rootutils; rootutils.setup_root(__file__, indicator='.project-root', pythonpath=True)",
    "by git": "sys.path.insert(0, str(next(p for p in Path(__file__).parents if (p / '.git').exists())))",
    "by the working folder": "sys.path.insert(0, os.getcwd())",
}


@pytest.mark.parametrize("how", FINDS_ITS_ROOT)
@pytest.mark.parametrize("kind", ["entry", "script"])
def test_project_that_finds_its_own_root_runs_the_code_as_submitted(project, tmp_path, how, kind):
    subprocess.run(["git", "init", "-q", project.path], check=True)
    project.write(".project-root", "")
    project.write("src/model.py", "VERSION = 'submitted'")
    project.write(
        "tools/train.py",
        f"""
        import os, sys
        from pathlib import Path
        Path("src/model.py").write_text("VERSION = 'edited afterwards'")
        Path("generated.py").write_text("")
        {FINDS_ITS_ROOT[how]}
        from src.model import VERSION
        {"import generated" if "working" in how else ""}
        print("running", VERSION)
        def main(cfg): pass
        """,
    )
    code = ["entry=tools/train.py:main"] if kind == "entry" else ["--", "tools/train.py"]
    assert "running submitted" in project(f"output_dir={tmp_path / 'elsewhere'}", *code)


def test_snapshot_takes_in_no_other_run(project):
    project.write("job.py", "import hydra_launch\nfor _ in hydra_launch.current().steps(range(2)): pass")
    project.python("job.py")
    project.write("half-made/.launching.json", "{}")
    project.write("half-made/code/job.py", "")
    project.write("configs/run.json", '{"lr": 1}')
    project("output_dir=run", "--", "job.py")
    code = project.path / "run/code"
    assert sorted(str(path.relative_to(code)) for path in code.rglob("*.*") if path.is_file()) == [
        ".snapshot.json",
        "configs/run.json",
        "job.py",
        "workload.py",
    ]


def readable_by_others(project):
    """The names and the contents that another user can see."""

    def is_open(path):
        return all(above.stat().st_mode & stat.S_IXOTH for above in path.parents if project.path in above.parents)

    seen = [path for path in (project.path / "outputs").rglob("*") if is_open(path)]
    files = [path for path in seen if path.is_file() and path.stat().st_mode & stat.S_IROTH]
    return repr([seen, *(path.read_bytes() for path in files)])


@pytest.mark.parametrize(
    "words",
    [
        ["+token=hunter2", "entry=job:main"],
        ["-m", "+token=hunter2,hunter22", "entry=job:main"],
        ["launch.env.HF_TOKEN=hunter2", "entry=job:main"],
        ["--", "job.py", "--password", "hunter2"],
    ],
)
def test_secret_reaches_the_code_and_nobody_else(project, words):
    project.write(
        "job.py",
        "import os, sys\ndef main(cfg):\n    print('got', cfg.get('token') or os.environ['HF_TOKEN'])\nprint('got', sys.argv[-1])",
    )
    assert "hunter2" not in project("+slurm=mycluster", "--dry-run", *words, PATH="")
    assert "only you can open" in project(*words)
    assert all("got hunter2" in log.read_text() for log in project.path.rglob("rank-0.log"))
    assert "hunter2" not in readable_by_others(project) + project("status", "--json")


def test_config_is_no_more_readable_than_the_file_it_was_made_from(project):
    project.write("mine.yaml", "patient: hunter2").chmod(0o600)
    project.write("job.py", "def main(cfg): pass")
    project("entry=job:main", "config_file=mine.yaml")
    assert "hunter2" not in readable_by_others(project) and "run.json" in readable_by_others(project)


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ([], "classify"),
        (["+token=abc", "epochs=2"], "classify:epochs=2"),
        (["output_dir=outputs/2027-01-04/12-00-00", "entry=workload:main"], "workload"),
    ],
)
def test_jobs_name_says_what_it_runs(project, words, name):
    assert f"--job-name={name}\n" in project("+slurm=mycluster", "--dry-run", *words)
