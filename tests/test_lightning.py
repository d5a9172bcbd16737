import copy
import os
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

from tests.hooks.ranks import HAS_CUDA, on_two_ranks
from tests.lightning_support import Task, fit_and_save, fit_on_a_rank, trainer
from tests.support import assert_same_weights, assert_values, by_hand, data_loss, matrices
from torchreg import L1, L2, SpectralNorm
from torchreg.lightning import Constrain, Regularize
from torchreg.schedules import Budget, Linear


def fitted(task, *callbacks, **options):
    trainer(*callbacks, **options).fit(task)
    return task


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ({}, {}),
        ({}, {"accumulate_grad_batches": 4}),
        ({}, {"precision": "bf16-mixed"}),
        ({}, {"precision": "64-true"}),
        ({"optimizer": "LBFGS"}, {"precision": "64-true", "max_steps": 1}),
    ],
)
def test_equals_the_hand_written_term(task, options, device):
    options |= {"accelerator": device.type}
    hooked = fitted(Task(**task), Regularize(L2(0.05)), **options)
    assert_same_weights(hooked, fitted(Task(l2=0.05, **task), **options), 1e-5)


class Still(Task):
    def __init__(self, **options):
        super().__init__(lr=0.1, optimizer="SGD", **options)
        for weight in matrices(self):
            torch.nn.init.ones_(weight)

    def training_step(self, batch, index):
        return 0 * super().training_step(batch, index)


@pytest.mark.parametrize("mode", ["gradient", "decoupled", "proximal"])
@pytest.mark.parametrize("setup", ["plain", "clipped", "autocast", "scaled", "scaled and fused"])
def test_the_step(mode, setup, device):
    options = (
        {"gradient_clip_val": 1e-3}
        if setup == "clipped"
        else {"precision": "bf16-mixed"}
        if setup == "autocast"
        else {}
    )
    if "scaled" in setup:
        options["plugins"] = MixedPrecision("16-mixed", device.type, torch.amp.GradScaler(device.type, 1024))
    callback = Regularize(L1(0.5) if mode == "proximal" else L2(0.25), mode=mode)
    task = fitted(Still(fused="fused" in setup), callback, max_steps=1, accelerator=device.type, **options)
    assert_values(task.net[0].weight, 0.95)


def test_a_skipped_batch_gets_no_penalty():
    class Skipping(Still):
        def training_step(self, batch, index):
            return super().training_step(batch, index) if index == 1 else None

    assert_values(fitted(Skipping(), Regularize(L2(0.25))).net[0].weight, 0.95)


class Manual(Still):
    automatic_optimization = False

    def training_step(self, batch, index):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(0 * data_loss(self.net, 0))
                optimizer.step()

    def configure_optimizers(self):
        return [self.make(layer.parameters()) for layer in self.net[::2]]


@pytest.mark.parametrize(
    ("callback", "expected"),
    [
        (Regularize(L2(0.25), schedule=Budget(1.0)), [0.95, 0.95, 0.95]),
        (Regularize(L2(0.25), optimizer_index=1), [1, 0.95, 1]),
        (Regularize(L2(0.25, include="net.4.*")), [1, 1, 0.95]),
    ],
)
def test_manual_optimisation_with_several_optimizers(callback, expected):
    task = fitted(Manual(), callback, max_steps=3, log_every_n_steps=1)
    assert [weight.mean().item() for weight in matrices(task)] == pytest.approx(expected)


def test_logs_each_term_apart_from_the_loss_and_only_on_logging_steps(tmp_path):
    calls = []

    class Counted(L2):
        def value(self, weight):
            if not torch.is_grad_enabled():  # the hook's own gradient is taken with it on
                calls.append(1)
            return super().value(weight)

    callback = Regularize(L1(0.5) + 2 * Counted(0.01), schedule=Linear(0, 1, steps=10))
    task = fitted(Task(lr=0.0), callback, logger=TensorBoardLogger(tmp_path, "", ""), log_every_n_steps=3)
    events = EventAccumulator(str(tmp_path)).Reload()
    expected = {
        "loss": [data_loss(task.net, step).item() for step in (2, 5)],
        "penalty/L1/strength": [0.1, 0.25],
        "penalty/L1/value": [by_hand(task, l1=strength).item() for strength in (0.1, 0.25)],
        "penalty/Counted/strength": [0.004, 0.01],
        "penalty/sparsity": [0, 0],
    }
    for tag, values in expected.items():
        assert {event.step: event.value for event in events.Scalars(tag)} == pytest.approx(
            dict(zip((2, 5), values, strict=True))
        )
    assert len(calls) == 2 * 3  # two logging steps, three layers


@pytest.mark.slow
def test_200_steps_equal_100_and_100_bit_for_bit_whatever_is_logged(tmp_path, device):
    def start(**options):
        ramp = Regularize(L1(1e-3) + SpectralNorm(0.01), mode="proximal", schedule=Linear(0, 1, steps=150))
        others = Regularize(L2(1e-3), schedule=Budget(5.0)), Constrain(L2(), bound=1.0, per="unit")
        return trainer(ramp, *others, accelerator=device.type, **options)

    start(max_steps=200, log_every_n_steps=1).fit(unbroken := Task())
    (first := start(max_steps=100)).fit(Task())
    first.save_checkpoint(tmp_path / "half.ckpt")
    start(max_steps=200).fit(resumed := Task(), ckpt_path=tmp_path / "half.ckpt", weights_only=True)
    assert_same_weights(unbroken, resumed, 0)
    keys = torch.load(tmp_path / "half.ckpt", weights_only=True)["callbacks"]
    assert list(keys) == ["torchreg[penalty]", "torchreg[penalty-2]", "torchreg[constraint]"]


def test_a_second_fit_neither_doubles_the_penalty_nor_loses_the_step():
    callback, task = Regularize(L2(0.25)), Still()
    (fitter := trainer(callback, max_steps=1)).fit(task)
    fitter.fit_loop.epoch_loop.max_steps = 2
    fitter.fit(task)
    assert callback.handles[0].step == 2
    assert copy.deepcopy(callback).state_dict()["handles"]["0"]["step"] == 2
    fitted(task, callback, max_steps=1)
    assert callback.handles[0].step == 1
    assert_values(task.net[0].weight, 0.95**3)


def test_identical_instances_add_up():
    assert_values(
        fitted(Still(), *(Regularize(L2(0.125)) for _ in range(2)), max_steps=1).net[0].weight, 0.95
    )


@pytest.mark.parametrize(
    "average", [WeightAveraging, lambda: StochasticWeightAveraging(0.01, swa_epoch_start=1)]
)
def test_weight_averaging(average):
    options = {"max_steps": -1, "max_epochs": 3, "precision": "64-true"}
    assert_same_weights(
        fitted(Task(), Regularize(L2(0.05)), average(), **options),
        fitted(Task(l2=0.05), average(), **options),
        1e-6,
    )


def test_lightning_cli_builds_it_from_yaml(tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text("""
trainer:
  max_steps: 2
  accelerator: cpu
  enable_progress_bar: false
  callbacks:
  - class_path: torchreg.lightning.Regularize
    init_args:
      mode: proximal
      schedule: {class_path: torchreg.schedules.Linear, init_args: {start: 0, end: 1, steps: 4}}
      penalty:
        class_path: torchreg.Sum
        init_args:
          penalties:
          - {class_path: torchreg.L1, init_args: {strength: 1e-3, include: [net.0.*, torch.nn.Linear]}}
          - {class_path: torchreg.SpectralNorm, init_args: {strength: 0.01, exclude: net.4.weight}}
  - class_path: torchreg.lightning.Regularize
    init_args:
      penalty: {class_path: torchreg.L2}
      schedule: {class_path: torchreg.schedules.Budget, init_args: {omega: 5}}
  - class_path: torchreg.lightning.Constrain
    init_args: {penalty: {class_path: torchreg.L2}, bound: 2}
""")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    cli = LightningCLI(Task, args=["fit", "--config", "config.yaml"])
    assert cli.trainer.callbacks[0].handles[0].factor == 0.5
    assert by_hand(cli.model, l2=1) <= 2 * (1 + 1e-6)


def test_two_processes_equal_one(tmp_path):
    on_two_ranks(partial(fit_on_a_rank, tmp_path), tmp_path)
    for strategy in ("ddp", "fsdp2"):
        assert_as_in_one_process(tmp_path / strategy)


def test_two_spawned_processes_equal_one(tmp_path):
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES=""):
        fit_and_save(tmp_path / "spawned", strategy="ddp_spawn" if HAS_CUDA else "ddp_fork", devices=2)
    assert_as_in_one_process(tmp_path / "spawned")


def assert_as_in_one_process(folder):
    fit_and_save(alone := folder.with_suffix(".alone"))
    one, two = (torch.load(next(path.rglob("*.ckpt")), weights_only=True) for path in (alone, folder))
    assert_close(one["state_dict"], two["state_dict"])
    factors = [saved["callbacks"]["torchreg[penalty]"]["handles"]["0"]["factor"] for saved in (one, two)]
    assert factors[0] == pytest.approx(factors[1]) != 1


@pytest.mark.parametrize(("strategy", "name"), [(FSDPStrategy, "FSDP1"), (DeepSpeedStrategy, "DeepSpeed")])
def test_other_sharding_strategies_are_refused(strategy, name):
    fitter = trainer()
    fitter._accelerator_connector.strategy = object.__new__(strategy)  # neither can start on a CPU
    with pytest.raises(ValueError, match=f"{name}.*fully_shard"):
        Regularize(L2()).setup(fitter, Task(), "fit")


def test_bad_arguments():
    with pytest.raises(ValueError, match="Unknown mode"):
        Regularize(L1(), mode="decay")
    with pytest.raises(ValueError, match="Budget"):
        Constrain(L1() + L2(), bound=1)
    with pytest.raises(ValueError, match="optimizer_index is 1"):
        fitted(Task(), Regularize(L1(), optimizer_index=1))
    with pytest.raises(ValueError, match="holds none"):
        fitted(Manual(), Regularize(L1(include="net.0.*"), optimizer_index=1))
