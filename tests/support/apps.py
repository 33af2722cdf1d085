"""A Hydra app that tests launch here and on the cluster."""

APP = """
    import dataclasses, enum, logging, os, pathlib
    import hydra, hydra_launch
    from hydra.core.config_store import ConfigStore
    from hydra.core.hydra_config import HydraConfig
    from omegaconf import OmegaConf

    class Size(enum.Enum):
        SMALL, LARGE = 1, 2

    @dataclasses.dataclass
    class Model:
        size: Size = Size.SMALL
        path: pathlib.Path = pathlib.Path("a")

    @dataclasses.dataclass
    class Config:
        model: Model = dataclasses.field(default_factory=Model)
        seed: int = 42
        resume: str = "mine"
        rank: int = 16
        logs: str = "${hydra:runtime.output_dir}/logs"

    ConfigStore.instance().store(name="typed", node=Config)

    @hydra_launch.main(config_path="conf", config_name="plain", version_base=None)
    def main(cfg):
        logging.getLogger("app").info("hello from %s", os.environ["RANK"])
        assert HydraConfig.get().job.name == "app" and HydraConfig.get().runtime.output_dir == cfg.output_dir
        assert cfg.logs == cfg.output_dir + "/logs" and hydra.utils.get_original_cwd().endswith("my project")
        model = OmegaConf.to_object(cfg.model)
        return [repr(model), cfg.seed, cfg.resume, cfg.rank, cfg.world_size, os.getcwd() == cfg.output_dir]

    if __name__ == "__main__":
        main()
"""
