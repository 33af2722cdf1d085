"""Sweeps, on a real cluster and on this machine."""

from support.lab import wait_until
from support.sweeps import POINT, starts, states, sweep

# A script that needs no torch. It fails while the project has a file `fail-X`, and waits while it has `hold-X`.


def test_same_output_dir_adds_only_new_points_and_no_point_gets_anothers_folder(project):
    sweep(project, "+x=1e-3,0.5")
    assert "2 completed" in sweep(project, "+x=0.7,0.5,0.001")
    sweep(project, "+x=0.5", "seed=0,1")
    found = starts(project)
    assert {name: [line.split()[0] for line in lines] for name, lines in found.items()} == {
        "x=0.001": ["0.001"],
        "x=0.5": ["0.5"],
        "x=0.7": ["0.7"],
        "seed=1": ["0.5"],
    }
    assert "x: 0.5 -> 0.7" in sweep(project, "+x=0.7", "seed=0,1", status=2)


def test_local_sweep_is_queued_over_the_gpus(project):
    gpus = ["GPU-aa", "GPU-bb", "5", "7"]
    project.write("point.py", POINT)
    for x in range(8):
        project.write(f"hold-{x}", "")
    launcher = project.start(
        "-m", "output_dir=outputs/sweep", "+x=range(8)", "--", "point.py", "${x}", CUDA_VISIBLE_DEVICES=",".join(gpus)
    )
    wait_until(lambda: len([lines for lines in starts(project).values() if lines]) == 4, "four points")
    assert list(states(project).values()) == ["running"] * 4 + ["pending"] * 4
    assert sorted(lines[0].split()[2] for lines in starts(project).values()) == sorted(gpus)
    (project.path / "hold-2").unlink()
    assert wait_until(lambda: starts(project).get("x=4"), "the fifth")[0].split()[2] == "5"
    for file in project.path.glob("hold-*"):
        file.unlink()
    assert "8 completed" in project.finish(launcher)


def test_point_that_was_launched_anew_is_left_to_that_launch(project):
    project.write("point.py", POINT)
    project.write("hold-1", ""), project.write("hold-2", "")
    first = project.start("-m", "output_dir=outputs/sweep", "+x=1,2", "--", "point.py", "${x}")
    wait_until(lambda: starts(project), "the first point")
    project("cancel", "outputs/sweep/x=2")
    second = project.start("resume", "outputs/sweep/x=2")
    wait_until(lambda: starts(project).get("x=2"), "the second point")
    (project.path / "hold-1").unlink()
    first.wait(60)
    (project.path / "hold-2").unlink()
    project.finish(second)
    assert (len(starts(project)["x=2"]), project.status("outputs/sweep/x=2")["endings"]) == (1, ["completed"])


def test_of_commands_that_race_for_a_folder_the_winners_config_runs(project):
    project.write("point.py", POINT)
    racers = [project.start("output_dir=outputs/run", f"+x={x}", "--", "point.py", "${x}") for x in range(6)]
    statuses = [racer.wait() for racer in racers]
    assert sorted(statuses) == [0] + [2] * 5
    assert (project.run / "starts").read_text().split()[0] == str(statuses.index(0))


def test_awkward_values_get_safe_folders_and_reach_the_code_unchanged(project):
    values = [
        "a/b",
        "a_b",
        "../../up",
        "k=v",
        "50%j",
        "[1]",
        'it\'s "so"',
        "two words",
        "学習率",
        "x" * 500,
        "x" * 501,
        "$(touch pwned)",
    ]
    project.write(
        "echo.py", "import os, sys; open(os.environ['HYDRA_LAUNCH_RUN_DIR'] + '/got', 'w').write(sys.argv[1])"
    )
    quoted = ",".join("'" + value.replace("'", "\\'") + "'" for value in values)
    project("-m", "output_dir=outputs/sweep", f"+x={quoted}", "--", "echo.py", "${x}")
    files = list(project.path.glob("outputs/sweep/*/got"))
    assert sorted(file.read_text() for file in files) == sorted(values)
    assert all(len(file.parent.name) <= 80 and file.parent.name.isascii() for file in files)
    assert not (project.path / "pwned").exists()


def test_hydra_sweeper_params_and_globs_expand(project):
    project.write(
        "configs/config.yaml",
        "defaults: [{size: small}, _self_]\nx: 0\nhydra: {mode: MULTIRUN, sweeper: {params: {x: '1,2', size: glob(*)}}}",
    )
    for size in ("small", "large"):
        project.write(f"configs/size/{size}.yaml", f"name: {size}")
    project.write("job.py", "")
    project("output_dir=outputs/sweep", "--", "job.py")
    assert sorted(states(project)) == ["size=large,x=1", "size=large,x=2", "size=small,x=1", "size=small,x=2"]
    header, first, *_ = project("status", "outputs/sweep", "--watch").splitlines()
    assert (header.split()[:3], first.split()[:3]) == (["x", "size", "state"], ["1", "large", "completed"])
