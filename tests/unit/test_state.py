"""State that must come back with more than its values, and what a save need not write again."""

import copy
import stat

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hydra_launch.checkpoint.digests import bytes_of, digest, weighted_sums
from hydra_launch.checkpoint.weights import export
from hydra_launch.errors import UsageError
from support.saving import save, tracking


def convolution(memory_format, make=lambda parameters: torch.optim.AdamW(parameters, fused=True)):
    torch.manual_seed(0)
    model = nn.Conv2d(4, 8, 3).to(memory_format=memory_format)
    return {"model": model, "optimizer": make(model.parameters())}


def step(state):
    weight = state["model"].weight
    state["optimizer"].zero_grad()
    state["model"](torch.arange(100.0).view(1, 4, 5, 5).sin().to(weight)).square().sum().backward()
    state["optimizer"].step()
    return weight.detach().flatten().tolist()


@pytest.mark.parametrize("saved_as", [torch.channels_last, torch.contiguous_format])
def test_fused_optimizer_follows_its_parameters_strides(tmp_path, saved_as):
    state, restored = convolution(saved_as), convolution(torch.channels_last)
    step(state)
    save(tracking(tmp_path, **state))
    tracking(tmp_path, **restored).arrive()
    assert step(restored) == pytest.approx(step(state), abs=0 if saved_as is torch.channels_last else 1e-6)


@given(st.permutations(range(3)))
def test_any_tensor_comes_back_with_its_strides(tmp_path_factory, order):
    tensor, restored, folder = torch.rand(2, 3, 4).permute(order), {}, tmp_path_factory.mktemp("run")
    save(tracking(folder, state={"tensor": tensor}))
    tracking(folder, state=restored)
    assert restored["tensor"].stride() == tensor.stride() and torch.equal(restored["tensor"], tensor)


def test_optimizer_keeps_the_tensors_that_a_captured_graph_would_update(tmp_path):
    def make(parameters):
        return torch.optim.Adam(parameters, torch.tensor(0.1), foreach=False)

    def tensors(optimizer):
        return [optimizer.param_groups[0]["lr"], *(t for state in optimizer.state.values() for t in state.values())]

    state, restored = convolution(torch.channels_last, make), convolution(torch.channels_last, make)
    for _ in range(2):
        step(state)
    step(restored)
    captured = tensors(restored["optimizer"])
    save(tracking(tmp_path, **state))
    tracking(tmp_path, **restored).arrive()
    assert list(map(id, tensors(restored["optimizer"]))) == list(map(id, captured))
    assert all(map(torch.equal, captured, tensors(state["optimizer"])))


def test_optimizer_keeps_state_that_is_wider_than_its_parameter(tmp_path):
    parameters = [nn.Parameter(torch.ones(2, dtype=torch.bfloat16))]
    optimizer, restored = torch.optim.SGD(parameters), torch.optim.SGD(parameters)
    optimizer.state[parameters[0]]["master"] = master = torch.rand(2)
    save(tracking(tmp_path, optimizer=optimizer))
    tracking(tmp_path, optimizer=restored)
    assert restored.state[parameters[0]]["master"].tolist() == master.tolist()


def test_empty_state_is_never_silent(tmp_path, capsys):
    tracking(tmp_path, loss=nn.MSELoss(), scaler=torch.amp.GradScaler("cpu", enabled=False))
    assert capsys.readouterr().err == "warning: loss has an empty state_dict, so tracking it saves nothing.\n"


def test_type_that_cannot_be_saved_is_refused_when_it_is_tracked(tmp_path):
    with pytest.raises(UsageError, match=r"state is a tensor of torch\.float8_e4m3fnuz"):
        tracking(tmp_path, state=torch.zeros(1, dtype=torch.float8_e4m3fnuz))


@given(st.integers(0, 999), st.integers(0, 999), st.sampled_from([torch.float32, torch.bfloat16, torch.int8]))
def test_digests_tell_apart_what_sums_cannot(first, second, dtype):
    ours, theirs = torch.ones(1001, dtype=dtype), torch.ones(1001, dtype=dtype)
    ours[first], theirs[second] = -1, -1
    assert (digest(ours) == digest(theirs)) == (first == second)
    assert torch.equal(weighted_sums(bytes_of(ours)), weighted_sums(bytes_of(theirs))) == (first == second)


def fine_tuning():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1024, 1024).requires_grad_(False), nn.Linear(1024, 1024), nn.Linear(1024, 1))
    average = copy.deepcopy(model[2]).requires_grad_(False)
    return {"model": model, "average": average, "optimizer": torch.optim.SGD(model[2].parameters())}


def test_weights_that_never_change_are_written_once_and_those_that_do_are_noticed(tmp_path):
    def train(steps, change=lambda model: None):
        state = fine_tuning()
        tracked = tracking(tmp_path, **state)
        if tracked.resumption.checkpoint:
            tracked.arrive()
        tracked.begin_training()
        for number in steps:
            state["average"].weight.data += 1
            change(state["model"])
            save(tracked, number)
        files = (tmp_path / f"checkpoints/step-{steps[-1]}").iterdir()
        return state, {file.name: file.stat() for file in files}

    _, first = train([1])
    first_file = (tmp_path / "checkpoints/step-1/rank-0.frozen.safetensors").open("rb")  # which keeps its inode taken
    _, later = train([2, 3, 4])
    assert later["rank-0.frozen.safetensors"].st_ino == first["rank-0.frozen.safetensors"].st_ino
    assert later["rank-0.safetensors"].st_size < 20_000 < 8_000_000 < later["rank-0.frozen.safetensors"].st_size

    changed, _ = train([5, 6], change=lambda model: model[0].weight.data[7, 7].add_(1))
    tracking(tmp_path, **(restored := fine_tuning()))
    for name in ("model", "average"):
        assert all(map(torch.equal, restored[name].parameters(), changed[name].parameters()))
    first_file.close()


def test_export_has_ordinary_permissions(tmp_path):
    save(tracking(tmp_path / "run", model=nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)))
    export(tmp_path / "run", tmp_path / "model.safetensors", None)
    (tmp_path / "ordinary").touch()
    assert len({stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("model.safetensors", "ordinary")}) == 1
