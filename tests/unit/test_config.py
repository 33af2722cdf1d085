"""Composition, times, names and frozen values, without starting anything."""

import itertools
import re
from dataclasses import dataclass, field

import pytest
import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from hydra_launch.config import keys, units
from hydra_launch.config.compose import App, Composer
from hydra_launch.config.names import folder_name
from hydra_launch.config.overrides import parse_overrides
from hydra_launch.config.points import expand
from hydra_launch.config.yaml_files import YamlWriter, read_plain, read_yaml
from hydra_launch.errors import UsageError
from hydra_launch.runs.folder import RunFolder


def points(*overrides, app=None):
    composer = Composer(app or App.default())
    return expand(composer, parse_overrides(overrides, composer.loader))


@pytest.fixture
def here(project, monkeypatch):
    monkeypatch.chdir(project.path)
    monkeypatch.setenv("XDG_CONFIG_HOME", project.env["XDG_CONFIG_HOME"])
    return project


def profile(here, text, *overrides):
    here.write("configs/slurm/site.yaml", "").write_bytes(text.encode())
    return points("+slurm=site", *overrides)[0].settings.profile


@dataclass
class Typed:
    rate: float = 1.0
    label: str = "a"
    sizes: list[int] = field(default_factory=lambda: [1])


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    ConfigStore.instance().store(group="typed", name="schema", node=Typed)
    (folder / "model").mkdir()
    (folder / "model/a.yaml").write_text("width: 1\nopts: {p: 1, q: [1, 2]}")
    (folder / "model/b.yaml").write_text("width: 2\nextra: ${lr}\nopts: {p: 2, q: [3, 4]}")
    (folder / "config.yaml").write_text(
        "defaults: [{model: a}, {typed: schema}, _self_]\nlr: 0.1\nname: run-${lr}\nnone: null\ngone: 1\nopts: [mine]"
    )
    return App("test", (str(folder),), "config")


SCALARS = ["1", "2.5", "1e-3", "true", "null", "abc", "'1'", "'a,b'", "'x y'", "-0.0", "${gone}", "???", "inf", "''"]
AXES = {
    **dict.fromkeys(
        ["lr", "name", "none", "model.width", "+new", "+deep.new", "++forced", "model.opts.q.1"],
        (*SCALARS, "[1,2]", "[]"),
    ),
    "model": ("a", "b"),
    "++model.opts": ("{p:7}", "{r:8}"),
    "++model.opts.p": ("5", "6", "{z:1}"),
    "typed.rate": ("1", "2.5", "'3'"),
    "typed.label": ("1", "true", "x"),
    "typed.sizes": ("[1,2]", "['3']"),
}


@settings(max_examples=25)
@given(data=st.data())
def test_each_points_config_is_what_hydra_composes(app, data):
    names = data.draw(st.lists(st.sampled_from(sorted(AXES)), min_size=1, max_size=3, unique=True))
    axes = [data.draw(st.lists(st.sampled_from(AXES[name]), min_size=1, max_size=2, unique=True)) for name in names]
    found = points(*(f"{name}={','.join(values)}" for name, values in zip(names, axes, strict=True)), app=app)
    with initialize_config_dir(app.folders[0], version_base=None):
        for point, values in zip(found, itertools.product(*axes), strict=True):
            expected = OmegaConf.to_container(
                compose("config", [f"{n}={v}" for n, v in zip(names, values, strict=True)])
            )
            ours = {key: value for key, value in point.config.items() if key in expected or key not in keys.TOP}
            assert repr(sorted(ours.items())) == repr(sorted(expected.items()))


@pytest.mark.parametrize(
    ("line", "seconds"),
    [
        ("timeout: 240", 240 * 3600),
        ("timeout: 1.5", 5400),
        ("time: 240", 240 * 60),
        ("timeout: 90m", 5400),
        ("time: 1h 30min", 5400),
        ("timeout: 14-0", 14 * 86400),
        ("time: 1-00:00:00", 86400),
        ("time: 12:00:00  # unquoted", 12 * 3600),
        ("timeout: 12:00:00", 12 * 3600),
        ("{time: 30:00, mem: 0}", 1800),
    ],
)
def test_times_mean_what_they_say(here, line, seconds):
    found = profile(here, line)
    assert found.time_limit == units.seconds(found.option("time"), "time", bare="m") == seconds


@given(st.integers(0, 400), st.integers(0, 23), st.integers(0, 59), st.integers(0, 59))
def test_every_spelling_of_a_time_agrees(days, hours, minutes, seconds):
    total = ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    spellings = [
        f"{days}-{hours}:{minutes:02}:{seconds:02}",
        f"{days * 24 + hours}:{minutes}:{seconds}",
        f"{total // 60}:{seconds}",
    ]
    spellings += [f"{days}d{hours}h {minutes} min {seconds}S", total]
    assert {units.seconds(text, "key") for text in spellings} == {total}


@pytest.mark.parametrize(
    ("written", "sent"), [("16G", "16G"), ("90GB", "90G"), ("0", "0"), ("1.5 GiB", "1536M"), ("64000", "64000")]
)
def test_memory_means_what_it_says(here, written, sent):
    assert profile(here, f"mem: {written}").option("mem") == sent


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("time: soon", "slurm.time=soon is not a time"),
        ("timeout: 1\ntime: 5", "both set"),
        ("mem: lots", "slurm.mem=lots"),
        ("mem: 64", "Write 64G or 64M"),
        ("ntasks-per-node: 4", "set num_gpus"),
        ("gres: gpu:a100:1,gpu:h100:1", "several kinds of GPU"),
        ('comment: "a\\nb"', "line break"),
        ("gpu_request: some", "must be one of"),
        ("partition: [a", "site.yaml"),
    ],
)
def test_bad_profile_is_refused_by_name(here, text, words):
    with pytest.raises(UsageError, match=re.escape(words)):
        profile(here, text)


def test_profile_sets_the_size_and_the_command_line_beats_it(here):
    profile(here, "nodes: 2\nngpus: 8")
    sizes = [[], ["num_gpus=4"], ["slurm.nodes=3"]]
    found = [points("+slurm=site", *overrides)[0].settings for overrides in sizes]
    assert [(s.num_machines, s.num_gpus) for s in found] == [(2, 8), (2, 4), (3, 8)]


def test_profiles_are_found_in_the_users_folder_and_may_build_on_each_other(here):
    here.write(".config/hydra-launch/slurm/base.yaml", "account: lab")
    found = profile(here, "defaults: [base, _self_]\nmail-type: [END, FAIL]\nexclusive: true\nnice: false")
    assert [found.option(name) for name in ("account", "mail-type", "exclusive", "nice")] == [
        "lab",
        "END,FAIL",
        True,
        None,
    ]


@pytest.mark.parametrize("saved", [lambda text: text.replace("\n", "\r\n"), lambda text: "\ufeff" + text])
def test_crlf_and_bom_change_nothing(here, saved):
    files = {
        "configs/slurm/site.yaml": "# @package _global_\nnum_gpus: 2\nslurm:\n  time: 12:00:00\n  setup: |\n    a\n    b\n",
        "more settings.yaml": "epochs: 3\n",
    }

    def composed(change):
        for name, text in files.items():
            here.write(name, "").write_bytes(change(text).encode())
        return points("+slurm=site", "config_file='more settings.yaml'")[0].config

    clean = composed(str)
    assert (clean["num_gpus"], clean["epochs"], clean["slurm"]["setup"]) == (2, 3, ["a\nb\n"])
    assert composed(saved) == clean


def test_config_file_lies_under_the_command_line_and_its_entry_drops_the_bundled_project(here):
    here.write("mine.yaml", "entry: a:b\nlr: 1\ndepth: 2\nlaunch: {keep_checkpoints: 7}")
    (point,) = points("config_file=mine.yaml", "lr=5", "+project=wandb")
    assert {key: value for key, value in point.config.items() if key not in keys.TOP} == {
        "lr": 5,
        "depth": 2,
        "project": "wandb",
    }
    assert (point.settings.keep_checkpoints, point.config["opts"]) == (7, ["project=wandb"])


def test_resolvers_are_frozen_once_and_the_environment_is_left_for_the_node(here, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    draws = itertools.count(10)
    OmegaConf.register_new_resolver("draw", lambda: next(draws), replace=True)
    OmegaConf.register_new_resolver("twice", lambda value: value * 2, replace=True)
    here.write(
        "mine.yaml",
        """
        entry: a:b
        double: ${twice:${drawn}}
        drawn: ${draw:}
        alias: ${drawn}
        token: ${oc.env:TOKEN}
        derived: ${twice:${token}}
        mixed: ${oc.env:TOKEN}/${now:%Y}
        fallback: ${oc.env:TOKEN,${now:%Y}}
        late: ${twice:${rank}}
        """,
    )
    config = points("config_file=mine.yaml")[0].config
    assert (config["drawn"], config["double"], config["alias"], config["late"]) == (
        10,
        20,
        "${drawn}",
        "${twice:${rank}}",
    )
    assert re.fullmatch(r"\$\{oc.env:TOKEN\}/\d{4} \$\{oc.env:TOKEN,\d{4}\}", f"{config['mixed']} {config['fallback']}")
    assert "secret" not in str(config)


TEXT = st.text(st.characters(exclude_categories=["Cs", "Cc"]), max_size=12).filter(lambda text: "$" not in text)
LOOKALIKES = st.sampled_from(
    [
        "1e-3",
        "1E5",
        "1_000",
        "12:00:00",
        "yes",
        "null",
        "~",
        "0x1f",
        "010",
        "2027-01-01",
        ".5",
        "1.e3",
        "",
        "time: 1:00",
    ]
)
CONFIGS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT | LOOKALIKES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT | LOOKALIKES | st.just("time"), inner, max_size=3),
)


@given(CONFIGS)
def test_frozen_config_reads_back_unchanged(tmp_path_factory, value):
    file = tmp_path_factory.getbasetemp() / "config.yaml"
    file.write_text(YamlWriter()({"key": value}), encoding="utf-8")
    assert (
        repr(read_plain(file))
        == repr(OmegaConf.to_container(RunFolder(file.parent).load_config()))
        == repr({"key": value})
    )


@given(
    st.lists(
        st.lists(st.text(min_size=1).map("k={}".format), max_size=3).map(sorted).map(tuple),
        min_size=2,
        max_size=5,
        unique=True,
    )
)
def test_folder_names_are_short_safe_and_distinct(sets):
    names = [folder_name(overrides) for overrides in sets]
    assert len(set(names)) == len(names)
    assert all(re.fullmatch(r"\w[\w.,=+-]{0,79}", name, re.ASCII) and ".." not in name for name in names)


@pytest.mark.parametrize(
    ("text", "overrides", "gres", "tasks"),
    [
        ("gres: gpu:a100:4", [], "gpu:a100:4", "4"),
        ("gres: gpu:2,tmp:10G", [], "gpu:2,tmp:10G", "2"),
        ("gres: gpu:a100:4", ["num_gpus=2"], "gpu:a100:2", "2"),
        ("gres: gpu:1g.10gb", [], "gpu:1g.10gb:1", "1"),
        ("", ["+slurm.gres=gpu:h100:3"], "gpu:h100:3", "3"),
        ("gres: gpu:a100:4\ngpu_request: none", [], "gpu:a100:4", "1"),
    ],
)
def test_gres_gives_the_type_and_the_count(here, text, overrides, gres, tasks):
    found = profile(here, text, *overrides)
    assert (found.option("gres"), found.option("ntasks-per-node")) == (gres, tasks)


TEXTS = st.lists(st.sampled_from(["time: 12:30", ", ", "timeout: 1:00:00", " #", "}", "\n", "é"]), max_size=4).map(
    "".join
)


@given(TEXTS, st.sampled_from([None, "'", '"', "|"]))
def test_only_the_launchers_own_clock_times_become_text(tmp_path_factory, text, style):
    file = tmp_path_factory.mktemp("yaml") / "config.yaml"
    note = yaml.dump({"note": text}, default_style=style, allow_unicode=True).removesuffix("...\n")
    file.write_text(note + "time: 1:30\nslurm: {time: 12:00:00, begin: &b 9:00}", encoding="utf-8")
    assert read_yaml(file)[0] == {"note": text, "time": 90, "slurm": {"time": "12:00:00", "begin": "9:00"}}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('note: "cost ${5"', "at note: .* write"),
        ("null: 1", "key type"),
        ("x: &a [*a]", "stands inside itself"),
        (BOMB, "limit of 100,000 values"),
        ("x: " + "[" * 500 + "]" * 500, "50 levels deep"),
        ("x: " + "y" * 2_000_000, "limit of 2 MB"),
        ("a: {b: 1}\nc: ${a.bb}", "c: .{a.bb} names no key. Did you mean 'a.b'"),
        ("a: {b: '${..nothing}'}", "names no key. Add it with .nothing"),
        ("a: [1]\nc: x-${a[1]}", "names no key"),
    ],
    ids=lambda text: text[:20],
)
def test_config_that_cannot_work_gets_a_message(here, text, words):
    here.write("extra.yaml", text)
    with pytest.raises(UsageError, match=words):
        points("config_file=extra.yaml")


def test_references_that_are_known_only_later_are_let_through(here):
    later = ["${rank}", "${oc.env:NOWHERE}", "${mine:1}", "\\${text}", "${alias.lr}", "${..optim.lr}", "${output_dir}"]
    here.write("extra.yaml", yaml.dump({"alias": "${optim}", "later": later}))
    assert points("config_file=extra.yaml")[0].config["later"] == later
