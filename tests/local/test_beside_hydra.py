"""One app, under `@hydra.main` and under `@hydra_launch.main`."""

import json

from omegaconf import OmegaConf

APP = """
    import dataclasses, enum, importlib, json, os, pathlib, random, typing
    import hydra
    from hydra.core.config_store import ConfigStore
    from hydra.core.hydra_config import HydraConfig
    from omegaconf import OmegaConf

    def register():
        Size = enum.Enum("Size", "SMALL LARGE")
        Layer = dataclasses.make_dataclass("Config", [("size", Size, Size.SMALL)])
        fields = [("size", Size, Size.SMALL), ("layers", typing.List[Layer], dataclasses.field(default_factory=lambda: [Layer()]))]
        ConfigStore.instance().store("made", dataclasses.make_dataclass("Config", fields), group="model")
        ConfigStore.instance().store("loose", {"size": Size.LARGE, "paths": [pathlib.Path("a")]}, group="data")
    register()

    @importlib.import_module(os.environ["DECORATOR"]).main(config_path="conf", config_name="main", version_base="1.3")
    def main(cfg):
        job, runtime = HydraConfig.get().job, HydraConfig.get().runtime
        seen = {key: repr(OmegaConf.to_object(cfg[key])) for key in ("model", "data", "texts")}
        seen |= {
            "seed": cfg.seed,
            "teacher": hydra.compose("teacher", ["depth=2"]).width,
            "job": [job.name, job.config_name, dict(runtime.choices)["model"], os.environ["MINE"], os.environ["FIRST"]],
            "files": sorted(os.listdir(pathlib.Path(runtime.output_dir, ".hydra"))),
            "folder": os.getcwd() == runtime.output_dir,
        }
        print("seen", json.dumps(seen))
        print("drawn", random.random())

    if os.environ["DECORATOR"] == "hydra":
        os.environ["FIRST"] = "x-2"
    elif "RANK" in os.environ:  # as CUDA would read it
        import torch
        torch.cuda.is_available = lambda: os.environ.setdefault("FIRST", os.environ.get("MINE", "too late")) is None
    main()
"""

CONFIG = """
    defaults: [{model: made}, {data: loose}, _self_]
    seed: null
    x: 2
    texts: {prompt: "time: 12:30, place: x", time: 12:30, number: "1e-3", raw: '\\${x}'}
    hydra: {job: {chdir: true, env_set: {MINE: "x-2"}}}
"""


def test_app_sees_what_it_saw_under_hydra(project):
    project.write("app.py", APP)
    project.write("conf/main.yaml", CONFIG)
    project.write("conf/teacher.yaml", "depth: 1\nwidth: ${depth}")

    def run(decorator, folder):
        output = project.python("app.py", "model.size=LARGE", f"hydra.run.dir={folder}", DECORATOR=decorator)
        lines = dict(line.partition(" ")[::2] for line in output.splitlines())
        written = OmegaConf.to_container(OmegaConf.load(project.path / folder / ".hydra/config.yaml"))
        overrides = (project.path / folder / ".hydra/overrides.yaml").read_text()
        return [json.loads(lines["seen"]), written["model"], written["texts"], overrides], lines["drawn"]

    (theirs, _), (ours, drawn), (_, drawn_again) = run("hydra", "a"), run("hydra_launch", "b"), run("hydra_launch", "c")
    assert ours == theirs and "<Size.LARGE: 2>" in ours[0]["model"]
    assert drawn != drawn_again
