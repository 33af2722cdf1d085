"""The package as users install it, outside the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from support.project import REPOSITORY


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_command_trains_the_default_project_in_an_empty_folder(project, tmp_path, source):
    copy, home, pip = tmp_path / "repository", tmp_path / "environment", [sys.executable, "-m", "pip", "-q"]
    shutil.copytree(REPOSITORY, copy, ignore=shutil.ignore_patterns(".*", "outputs", "__pycache__"))
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", *offline, "-w", tmp_path, copy], check=True)
        requirement = next(tmp_path.glob("*.whl"))
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for words in (["init"], ["add", "."], [*identity, "commit", "-m", "all"]):
            subprocess.run(["git", *words], cwd=copy, check=True, capture_output=True)
        requirement = f"git+file://{copy}"

    # The dependencies are borrowed. A folder named in a .pth file has its own .pth files ignored, so the checkout is not.
    venv.create(home, symlinks=True)
    packages = next(home.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run(
        [home / "bin/python", *pip[1:], "install", *offline, "--ignore-installed", requirement],
        check=True,
        cwd=tmp_path,
    )
    assert {path.name.partition("-")[0] for path in packages.iterdir()} == {"borrowed.pth", "hydra_launch"}
    shutil.rmtree(copy)

    (project.path / "workload.py").unlink()
    project.program = [home / "bin/hydra-launch"]
    project()
    (status,) = project.statuses()
    assert status["result"]["accuracy"] >= 0.97
    assert json.loads(next(project.path.glob("outputs/default/*/code/.snapshot.json")).read_text())["imports"][
        0
    ].startswith(str(packages))


def test_init_gives_a_project_that_trains_and_overwrites_nothing(project):
    project.write(".gitignore", "mine")
    assert "kept     .gitignore" in project("init")
    assert (project.path / ".gitignore").read_text() == "mine"
    project.python("launch.py", "num_gpus=2")
    assert project.statuses()[0]["result"]["mse"] < 0.01
