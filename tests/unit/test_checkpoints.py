"""What a checkpoint holds, and that all of it comes back."""

import collections
import dataclasses
import enum
import os
import pathlib
import random
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from torch import nn

from hydra_launch.checkpoint import memory
from hydra_launch.checkpoint.manifest import ResumePoint
from hydra_launch.checkpoint.weights import export
from hydra_launch.errors import UsageError
from hydra_launch.runs.files import names_in
from hydra_launch.training.cadence import auto_interval
from hydra_launch.training.cursor import Position
from support.saving import save, tracking

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]

Pair = collections.namedtuple("Pair", "left right")


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass(frozen=True)
class Box:
    content: object


def described(value):
    """Equal only for equal values of equal types."""
    if isinstance(value, torch.Tensor):
        dense = value.to_dense() if value.is_sparse else value
        return "tensor", value.layout, value.dtype, value.shape, repr(dense.tolist())
    if isinstance(value, dict):
        return (
            type(value),
            getattr(value, "default_factory", None),
            [(described(k), described(v)) for k, v in value.items()],
        )
    if isinstance(value, set | frozenset):
        return type(value), sorted(map(repr, value))
    if isinstance(value, list | tuple | collections.deque):
        return type(value), getattr(value, "maxlen", None), [described(item) for item in value]
    if isinstance(value, Box):
        return Box, described(value.content)
    return type(value), getattr(value, "dtype", None), repr(value)


DTYPES = [
    torch.float64,
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.int64,
    torch.uint8,
    torch.bool,
    torch.complex64,
    torch.complex128,
]
SHAPES = st.lists(st.integers(0, 3), max_size=3)
TENSORS = st.builds(
    lambda shape, dtype: torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype),
    SHAPES,
    st.sampled_from(DTYPES),
)
KEYS = st.none() | st.booleans() | st.integers() | st.text(max_size=4) | st.tuples(st.integers(), st.text(max_size=2))
LEAVES = (
    KEYS
    | st.floats()
    | st.binary(max_size=4)
    | st.complex_numbers()
    | TENSORS
    | TENSORS.map(lambda tensor: tensor.permute(list(reversed(range(tensor.dim())))))
    | st.builds(lambda shape, kind: np.ones(shape, kind), SHAPES, st.sampled_from(["f4", "i2", "?", "U3", ">i4"]))
    | st.sampled_from(
        [np.float32(1.5), np.int64(3), Colour.RED, torch.bfloat16, torch.device("cpu"), torch.Size([2]), range(1, 9, 2)]
    )
    | st.sampled_from(
        [
            pathlib.Path("a/b"),
            torch.eye(2).to_sparse(),
            OmegaConf.create([0.9, 0.99]),
            torch.arange(6.0)[::2],
            torch.ones(1).expand(3),
        ]
    )
    | st.sets(KEYS, max_size=3)
    | st.frozensets(KEYS, max_size=3)
)


def containers(inner):
    items, mappings = st.lists(inner, max_size=3), st.dictionaries(KEYS, inner, max_size=3)
    sequences = (
        items
        | items.map(tuple)
        | items.map(lambda found: collections.deque(found, 5))
        | st.builds(Pair, inner, inner)
        | inner.map(Box)
    )
    kinds = [dict, collections.OrderedDict, collections.Counter, lambda found: collections.defaultdict(list, found)]
    return sequences | st.builds(lambda kind, found: kind(found), st.sampled_from(kinds), mappings)


@settings(max_examples=200)
@given(st.recursive(LEAVES, containers, max_leaves=12), st.booleans())
def test_any_nested_state_comes_back_equal_types_included(tmp_path_factory, value, background):
    folder, restored = tmp_path_factory.mktemp("run"), {"stale": 1}
    saving = tracking(folder, state={"value": value})
    save(saving, background=background)
    saving.writer.wait()
    tracking(folder, state=restored)
    assert described(restored) == described({"value": value})


class Tricky(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 4), nn.Linear(4, 5, bias=False)
        self.head.weight = self.embed.weight
        self.norm, self.unused = nn.BatchNorm1d(4), nn.Linear(2, 2)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.narrow = nn.Linear(4, 4).bfloat16()

    def forward(self, tokens):
        return self.head(self.narrow(self.frozen(self.norm(self.embed(tokens))).bfloat16()).float())


def tricky_state(device, compiled=False):
    model = Tricky().to(device)
    optimizers = [
        torch.optim.Adam(model.embed.parameters()),
        torch.optim.SGD([*model.narrow.parameters(), *model.unused.parameters()], 0.1, momentum=0.9),
    ]
    ema = torch.optim.swa_utils.AveragedModel(model, use_buffers=False)
    generators = [random.Random(1), np.random.default_rng(1), torch.Generator().manual_seed(1)]
    return {
        "model": torch.compile(model, backend="eager") if compiled else model,
        "optimizers": optimizers,
        "ema": ema,
        "generators": generators,
        "history": {},
    }


def train_a_step(state, device):
    state["model"](torch.tensor([1, 2, 3], device=device)).square().sum().backward()
    for optimizer in state["optimizers"]:
        optimizer.step()
        optimizer.zero_grad()
    state["ema"].update_parameters(state["model"])
    python, numpy, ours = state["generators"]
    state["history"][len(state["history"])] = torch.tensor(
        [python.random(), numpy.random(), torch.rand((), generator=ours)]
    )


def snapshot(state):
    model = getattr(state["model"], "_orig_mod", state["model"])
    return described(
        [model.state_dict(), state["ema"].state_dict(), [o.state_dict() for o in state["optimizers"]], state["history"]]
    )


@pytest.mark.parametrize("room", ["gpu", "host", "none"])
@pytest.mark.parametrize("device", DEVICES)
def test_background_save_holds_exactly_its_step(tmp_path, monkeypatch, device, room):
    monkeypatch.setattr(memory, "gpu_has_room", lambda *_: room == "gpu")
    monkeypatch.setattr(memory, "host_has_room", lambda *_: room != "none")
    state = tricky_state(device, compiled=True)
    saving = tracking(tmp_path, device, **state)
    for step in (1, 2, 3):  # the state grows from one save to the next
        train_a_step(state, device)
        taken = saving.take(Position(), copy=True)
        assert taken.staged.is_copy == (room != "none")
        if step < 3 or room == "none":
            saving.write(taken, step, ResumePoint, 2, urgent=False)
    expected = snapshot(state)
    train_a_step(state, device)
    if room != "none":  # written only after the training has moved on
        saving.write(taken, 3, ResumePoint, 2, urgent=False)
    saving.writer.wait()

    restored = tricky_state(device)
    tracking(tmp_path, device, **restored).arrive()
    assert snapshot(restored) == expected
    train_a_step(restored, device)
    assert snapshot(restored) == snapshot(state)


def test_two_saves_never_overlap(tmp_path):
    saving, writing, release = tracking(tmp_path, state={"x": torch.ones(3)}), threading.Event(), threading.Event()
    saving.write(
        saving.take(Position(), copy=True),
        1,
        lambda: writing.set() or (release.wait() and ResumePoint()),
        2,
        urgent=False,
    )
    writing.wait()
    second = threading.Thread(target=save, args=(saving, 2, True))
    second.start()
    second.join(timeout=0.3)
    assert second.is_alive()
    release.set()
    second.join()
    saving.writer.wait()
    assert names_in(tmp_path / "checkpoints") == ["step-1", "step-2"]


def test_tensor_that_was_an_alias_at_the_start_does_not_overwrite_the_model(tmp_path):
    def fresh():
        model = nn.Linear(2, 2)
        return {"best": {"weights": model.state_dict()}, "model": model}

    state, restored = fresh(), fresh()
    state["best"]["weights"] = collections.OrderedDict(
        (key, value + 1) for key, value in state["model"].state_dict().items()
    )
    save(tracking(tmp_path, **state))
    tracking(tmp_path, **restored)
    assert described([restored["best"], restored["model"].state_dict()]) == described(
        [state["best"], state["model"].state_dict()]
    )


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (3, "cannot restore a int in place"),
        ({"hook": print}, "state/hook is a builtin_function"),
        (nn.LazyLinear(2), "Is it initialised"),
    ],
)
def test_state_that_cannot_be_saved_is_an_error_at_once(tmp_path, value, words):
    with pytest.raises(UsageError, match=words):
        tracking(tmp_path, state=value)


def test_state_that_does_not_fit_its_checkpoint_is_an_error(tmp_path):
    save(tracking(tmp_path, model=nn.Linear(2, 2), totals={}))
    with pytest.raises(UsageError, match="'model' does not fit"):
        tracking(tmp_path, model=nn.Linear(2, 3))
    with pytest.raises(UsageError, match="saved without it"):
        tracking(tmp_path, other={})
    with pytest.raises(UsageError, match="holds totals, which this attempt has not tracked"):
        save(tracking(tmp_path, model=nn.Linear(2, 2)), 2)


def test_weights_come_from_every_kind_of_source_and_export_loads_into_the_bare_model(tmp_path):
    trained = Tricky()
    save(tracking(tmp_path / "run", net=torch.compile(trained, backend="eager"), totals={}))
    export(tmp_path / "run", tmp_path / "exported.safetensors", None)
    Tricky().load_state_dict(safetensors.torch.load_file(tmp_path / "exported.safetensors"))
    safetensors.torch.save_model(trained, tmp_path / "tied.safetensors")
    torch.save(
        {"model": {f"module.{key}": value for key, value in trained.state_dict().items()}, "epoch": 3},
        tmp_path / "ddp.pt",
    )
    for source in ("run", "run/latest", "run/checkpoints/step-1", "exported.safetensors", "tied.safetensors", "ddp.pt"):
        model = Tricky()
        tracking(tmp_path / "new", init_from=tmp_path / source, model=model)
        assert described(model.state_dict()) == described(trained.state_dict()), source


def test_weights_load_without_running_pickled_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    torch.save({"weight": Trap()}, tmp_path / "weights.pt")
    with pytest.raises(UsageError, match="pickled code is never run"):
        tracking(tmp_path / "new", init_from=tmp_path / "weights.pt", model=nn.Linear(1, 1))
    assert not (tmp_path / "sprung").exists()


def test_tracked_config_leaves_its_secrets_in_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    config, restored = OmegaConf.create({"lr": 1, "part": {"lr": "${lr}", "token": "${oc.env:TOKEN}"}}), {}
    save(tracking(tmp_path, state={"config": config.part}))
    tracking(tmp_path, state=restored)
    assert "hunter2" not in (tmp_path / "checkpoints/step-1/rank-0.json").read_text()
    assert (restored["config"].lr, restored["config"].token) == (1, "hunter2")


def test_auto_interval_follows_the_costs():
    assert [auto_interval(*costs) for costs in [(0.001, 0.01), (0.6, 1), (0.1, 12)]] == [5, 60, 120]
