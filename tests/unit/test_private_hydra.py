"""Each use of a private part of Hydra or OmegaConf. If one of these fails after an upgrade, mend that function."""

import hydra
import pytest
from hydra.conf import HydraConf
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import QuotedString
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import UnsupportedInterpolationType

from hydra_launch.cli.arguments import launch_parser
from hydra_launch.config import private_hydra, private_omegaconf
from hydra_launch.config.overrides import parse_overrides


@pytest.fixture
def loader(tmp_path):
    files = {
        "first/config.yaml": f"defaults: [{{size: big}}, _self_]\nhydra: {{searchpath: ['file://{tmp_path}/third']}}",
        "second/size/big.yaml": "\ufeff# @package _global_\nwidth: 9",
        "third/depth/deep.yaml": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    return private_hydra.config_loader([str(tmp_path / "first"), str(tmp_path / "second")])


def test_config_loader(loader):
    assert loader.load_configuration("config", [], RunMode.RUN).width == 9


def test_become_global(loader, tmp_path):
    try:
        private_hydra.become_global("app", [str(tmp_path / "first"), str(tmp_path / "second")])
        assert hydra.compose("config").width == 9
    finally:
        GlobalHydra.instance().clear()


def test_repository_of(loader):
    assert "depth" in private_hydra.repository_of(loader, "config").get_group_options("", ObjectType.GROUP)


def test_apply_override():
    config = OmegaConf.create({"a": 1, "b": 2})
    for override in parse_overrides(["a=5", "~b", "+c.d=[1]"]):
        private_hydra.apply_override(config, override)
    assert config == {"a": 5, "c": {"d": [1]}}


def test_value_as_parsed():
    bare, quoted = map(private_hydra.value_as_parsed, parse_overrides(["a=x", "a='x'"]))
    assert bare == "x" and isinstance(quoted, QuotedString)


def test_with_value():
    single = private_hydra.with_value(parse_overrides(["a=1,2"])[0], 2)
    assert (single.value(), single.is_sweep_override()) == (2, False)


def test_locate_app():
    scope = {"__name__": "__main__"}
    exec(compile("def main(cfg): pass", "/project/train.py", "exec"), scope)
    assert private_hydra.locate_app(scope["main"], "conf") == ("train", "/project/conf")


def test_context_for_sweepers(loader):
    context = private_hydra.context_for_sweepers(loader)
    context.callbacks.on_job_start(config=OmegaConf.create(), task_function=print)
    assert context.config_loader is loader


def test_print_help(loader, capsys):
    private_hydra.print_help("app", loader, launch_parser())
    assert "hydra/sweeper" in capsys.readouterr().out


def test_print_info(loader, capsys):
    private_hydra.print_info("app", loader, "defaults", "config", [])
    assert "size/big" in capsys.readouterr().out


def test_without_resolvers():
    config = OmegaConf.create({"a": "${oc.env:NO_SUCH_VARIABLE,x}"})
    with private_omegaconf.without_resolvers("oc.env"), pytest.raises(UnsupportedInterpolationType):
        _ = config.a
    assert config.a == "x"


def test_node_at():
    config = OmegaConf.create({"a": "${nowhere}"}, flags={"struct": True})
    assert (str(private_omegaconf.node_at(config, "a")), private_omegaconf.node_at(config, "b")) == ("${nowhere}", None)


def test_declare_type():
    config = OmegaConf.create({})
    private_omegaconf.declare_type(config, HydraConf)
    assert OmegaConf.get_type(config) is HydraConf
