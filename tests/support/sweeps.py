"""A small job to sweep over, here and on the cluster."""

POINT = """
    import os, pathlib, sys, time
    folder, x = pathlib.Path(os.environ["HYDRA_LAUNCH_RUN_DIR"]), sys.argv[1]
    with open(folder / "starts", "a") as starts:
        print(x, os.environ["WORLD_SIZE"], os.environ.get("CUDA_VISIBLE_DEVICES"), file=starts)
    while os.path.exists(f"hold-{x}"):
        time.sleep(0.05)
    if os.path.exists(f"fail-{x}"):
        raise ValueError(f"no good: {x}")
"""


def sweep(project, *overrides, **options):
    project.write("point.py", POINT)
    return project("-m", "output_dir=outputs/sweep", *overrides, "--", "point.py", "${x}", **options)


def states(project):
    return {status["dir"].rpartition("/")[2]: status["state"] for status in project.statuses("outputs/sweep")}


def starts(project):
    return {file.parent.name: file.read_text().splitlines() for file in project.path.glob("outputs/sweep/*/starts")}
