"""What format 1 stored still opens. The files in format-1/ are never regenerated."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import torchreg
from tests.lightning_support import Task, trainer
from tests.support import data_loss, mlp, train
from torchreg.lightning import Constrain, Regularize
from torchreg.schedules import Budget
from torchreg_experiments.cli import main

STORED = Path(__file__).with_name("format-1")


def plain_loop():
    torch.manual_seed(0)
    layers = nn.Unflatten(1, (2, 3)), nn.Conv1d(2, 3, 2), nn.Flatten(), nn.Linear(6, 3)
    model = nn.Sequential(*layers).bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    penalty = torchreg.L1(0.01) + torchreg.SpectralNorm(0.1)
    return (
        model,
        optimizer,
        torchreg.attach(penalty, model, optimizer, mode="proximal", schedule=Budget(0.05)),
    )


def callbacks():
    return Regularize(torchreg.L2(0.01), schedule=Budget(1.0)), Constrain(torchreg.L1(), bound=50.0)


def keys(value, prefix=""):
    items = value.items() if isinstance(value, dict) else enumerate(value[:1]) if type(value) is list else ()
    return {path for key, part in items for path in (f"{prefix}{key}", *keys(part, f"{prefix}{key}/"))}


def test_a_handles_state():
    stored = torch.load(STORED / "handle.pt", weights_only=True)
    model, optimizer, handle = plain_loop()
    handle.load_state_dict(stored)
    again = handle.state_dict()
    assert again.pop("hook") == stored.pop("hook")
    assert (stored.pop("format"), again["format"]) == (1, 2)
    torch.testing.assert_close({key: again[key] for key in stored}, stored, atol=0, rtol=0)
    model, optimizer, fresh = plain_loop()
    train(model, optimizer, 3)
    assert keys(fresh.state_dict()) >= keys(stored) | {"hook"}
    assert (handle.step, handle.strength) == (3, pytest.approx(fresh.strength, rel=0.01))


def test_the_callbacks_state(tmp_path):
    stored = torch.load(STORED / "callbacks.pt", weights_only=True)
    first = trainer(*callbacks(), max_steps=3)
    first.fit(Task())
    first.save_checkpoint(path := tmp_path / "last.ckpt")
    checkpoint = torch.load(path, weights_only=True)
    assert keys(checkpoint["callbacks"]) >= keys(stored)
    torch.save(checkpoint | {"callbacks": stored}, path)
    trainer(*(resumed := callbacks())).fit(Task(), ckpt_path=path)
    trainer(*(unbroken := callbacks())).fit(Task())
    assert [callback.handles[0].step for callback in resumed] == [6, 6]
    assert resumed[0].handles[0].strength == pytest.approx(unbroken[0].handles[0].strength, rel=1e-4)


def test_a_config_and_its_results(tmp_path, capsys):
    stored = json.loads((STORED / "results.json").read_text())
    shutil.copy(STORED / "results.json", tmp_path)
    for out in (tmp_path, tmp_path / "fresh"):
        main(["compare", "--config", str(STORED / "config.yaml"), "--out", str(out)])
    assert "finished runs, which are kept" in capsys.readouterr().out
    assert json.loads((tmp_path / "results.json").read_text()) == stored
    assert keys(json.loads((tmp_path / "fresh/results.json").read_text())) >= keys(stored)


def test_a_pickled_penalty():
    stored = pickle.loads(STORED.with_name("penalty-0.1.pickle").read_bytes())
    layers = (
        torchreg.L1(0.1, include="0.*") + torchreg.SpectralNorm(0.2) + torchreg.GroupLasso(0.3, by="input")
    )
    fresh = layers + torchreg.Nuclear() + torchreg.Orthogonal() + torchreg.Lipschitz(input_shape=(6,))
    assert repr(stored) == repr(fresh)
    model = mlp()
    torch.testing.assert_close(stored(model), fresh(model))
    torchreg.attach(stored, model, optimizer := torch.optim.SGD(model.parameters()))
    train(model, optimizer, 1)


def newer_hooks():
    torch.manual_seed(0)
    model = mlp(6, 4, 3)
    model[0].weight.data[0] = 0
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    auto = torchreg.schedules.Auto(range(3), data_loss, every=1)
    return (
        model,
        optimizer,
        [
            torchreg.attach(torchreg.L2() + torchreg.SpectralNorm(every=4), model, optimizer, schedule=auto),
            torchreg.keep_zeros(model, optimizer),
        ],
    )


def named(by_position, names=("0.weight", "0.bias", "2.weight", "2.bias")):
    return {names[int(position)]: tensor for position, tensor in by_position.items()}


def test_the_state_of_auto_held_gradients_and_zeros():
    first, second = stored = torch.load(STORED / "auto-held-zeros.pt", weights_only=True)
    moved = (
        {"held": {"SpectralNorm": named(first["held"]["SpectralNorm"])}},
        {"zeros": named(second["zeros"])},
    )
    for handle, state, by_name in zip(newer_hooks()[2], stored, moved, strict=True):
        handle.load_state_dict(state)
        again, expected = handle.state_dict(), state | by_name | {"format": 2}
        if "controller" in state:
            old, new = expected.pop("controller")["searches"], again.pop("controller")["terms"]
            assert [term["strength"] for term in new.values()] == [term["strength"] for term in old.values()]
        assert again.pop("hook") == expected.pop("hook")
        expected["estimates"] = {term: kept for term, kept in state["estimates"].items() if kept}
        again["estimates"] = {term: kept for term, kept in again["estimates"].items() if kept}
        torch.testing.assert_close(again, expected, atol=0, rtol=0)


def half_precision():
    torch.manual_seed(0)
    model = mlp(6, 4, 3, dtype=torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    penalty = torchreg.L2(0.01) + torchreg.SpectralNorm(0.01, every=2)
    return model, optimizer, torchreg.attach(penalty, model, optimizer, mode="decoupled")


def thawed_late():
    """The first layer joins the optimizer after `keep_zeros` has started."""
    torch.manual_seed(0)
    model = mlp(6, 6, 6)
    model[2].weight.data[0] = 0
    optimizer = torch.optim.SGD(model[2].parameters(), 0.1)
    handle = torchreg.keep_zeros(model, optimizer)
    optimizer.add_param_group({"params": model[0].parameters()})
    return model, optimizer, handle


def test_what_rounding_took_finds_its_parameter():
    stored = torch.load(STORED / "half-precision.pt", weights_only=True)
    (handle := half_precision()[2]).load_state_dict(stored)
    keys = {"0.weight": "0.weight", "2.weight": "2.weight", "#0": "#0.weight", "#2": "#2.weight"}
    expected = {keys[key]: residual for key, residual in stored["residuals"].items()}
    torch.testing.assert_close(handle.state_dict()["residuals"], expected, atol=0, rtol=0)


@pytest.mark.parametrize("release", ["the second", "this one"])
def test_a_mask_stays_with_its_layer_when_a_group_is_added(release):
    model, optimizer, handle = thawed_late()
    state = handle.state_dict() if release == "this one" else torch.load(STORED / "thawed-late.pt")
    handle.remove()
    torchreg.keep_zeros(model, optimizer).load_state_dict(state)
    train_square(model, optimizer)
    assert model[0].weight.all() and torchreg.active(model[2], "output").tolist() == [1, 2, 3, 4, 5]


def test_a_layer_that_joins_later_keeps_its_own_zeros():
    model, optimizer, handle = thawed_late()
    model[0].weight.data[3] = 0
    train_square(model, optimizer)
    zeros = handle.state_dict()["zeros"]
    assert {name: mask.any(1).nonzero().item() for name, mask in zeros.items()} == {
        "0.weight": 3,
        "2.weight": 0,
    }
    assert torchreg.sparsity(model) == 1 / 6


def train_square(model, optimizer):
    model(torch.ones(1, 6, dtype=torch.float64)).sum().backward()
    optimizer.step()
