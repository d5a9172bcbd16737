"""On a second device, with and without Apple's limits, everything gives the CPU's result.

TORCHREG_SIMULATED_DEVICE=1 pytest tests/device/on_device.py
"""

import copy
import io
import warnings
from contextlib import nullcontext
from functools import partial

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn, optim
from torch.testing import assert_close
from torch.utils.data import DataLoader

import torchreg
from tests import transformers_support
from tests.auto import ridge
from tests.device.simulated import DEVICE, like_mps, syncs
from tests.penalties.test_contract import PENALTIES, Spread
from tests.support import mlp
from tests.test_docs import ROOT, blocks
from tests.trainers import project, test_lightning_best, test_transformers_best
from tests.validation import classes
from torchreg import L1, L2, SpectralNorm, attach, constrain
from torchreg.schedules import Budget, Cosine, TargetSparsity

SHAPE = (2, 6, 6)


@pytest.fixture(params=[nullcontext, like_mps], ids=["any", "apple"])
def limits(request):
    with request.param(), warnings.catch_warnings(action="ignore"):
        yield


def assert_same_on_both(function, tolerance=1e-4):
    results = []
    for device in ("cpu", DEVICE):
        torch.manual_seed(0)
        results.append(function(device))
    assert_close(*results, atol=tolerance, rtol=tolerance, check_device=False)


def on(device, batch):
    return [part.to(device) for part in batch]


def dense(device, *widths):
    return mlp(*widths or (6, 20, 4, 3), dtype=torch.float32).to(device), torch.randn(8, 6).to(device)


def cnn(device):
    layers = (
        nn.Conv2d(2, 6, 3),
        nn.BatchNorm2d(6),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(96, 40),
        nn.Linear(40, 3),
    )
    return nn.Sequential(*layers).eval().to(device), torch.randn(4, *SHAPE).to(device)


def steps(model, x, optimizer, count=3):
    for _ in range(count):
        optimizer.zero_grad()
        (model(x) - 1).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("mode", ["term", "gradient", "decoupled", "proximal"])
@pytest.mark.parametrize("name", PENALTIES)
def test_every_penalty_in_every_mode(name, mode, limits, monkeypatch):
    monkeypatch.setattr(Spread, "dtype", torch.float32)

    def run(device):
        model, x = dense(device)
        penalty, optimizer = PENALTIES[name](model), optim.SGD(model.parameters(), 0.01, 0.9)
        if mode == "term":
            (value := penalty(model)).backward()
            assert value.device == x.device
            return value, [p.grad for p in model.parameters()]
        try:
            handle = attach(penalty, model, optimizer, mode=mode)
        except ValueError as refusal:
            assert mode == "proximal"
            return hash(str(refusal))
        steps(model, x, optimizer)
        metrics, _ = handle.metrics(), handle.report()
        return model.cpu().state_dict(), metrics, handle.metrics()["sparsity"]

    assert_same_on_both(run, 2e-3)


HOOKS = {
    **{f"L1 per {per}": partial(constrain, L1(), bound=0.7, per=per) for per in ("model", "layer", "unit")},
    "L2": partial(constrain, L2(), bound=0.5, equal=True),
    "groups": partial(constrain, torchreg.GroupLasso(), bound=5.0),
    "spectral": partial(constrain, SpectralNorm(), bound=0.5, per="layer"),
    "zeros": torchreg.keep_zeros,
    "cosine": partial(attach, L1(0.01), schedule=Cosine(0, 1, steps=5)),
    "cautious": partial(attach, L2(0.1), mode="decoupled", cautious=True),
    "budget": lambda *args: attach(L2(0.1), *args, schedule=Budget(1.0)),
    "sparsity": lambda *args: attach(L1(), *args, mode="proximal", schedule=TargetSparsity(0.4)),
    "rounds": lambda *args: attach(L1(), *args, mode="proximal", schedule=TargetSparsity(0.4, steps=8)),
    "channels": lambda *args: attach(
        torchreg.ChannelLasso(input_shape=SHAPE, count="macs", multiple=2),
        *args,
        mode="proximal",
        schedule=TargetSparsity(0.3, steps=8),
    ),
    "convolutions": partial(attach, SpectralNorm(0.1) + SpectralNorm(0.1, input_shape=SHAPE, every=2)),
    "lipschitz": partial(attach, torchreg.Lipschitz(0.1, input_shape=SHAPE, target=0.01)),
}


def moved(state, device):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location=device)


@pytest.mark.parametrize("name", HOOKS)
def test_constraints_and_schedules_with_a_resume_on_the_other_device(name, limits):
    def start(device):
        torch.manual_seed(0)
        model, x = cnn(device)
        return x, (
            model,
            (optimizer := optim.SGD(model.parameters(), 0.01, 0.5)),
            HOOKS[name](model, optimizer),
        )

    def run(device):
        (x, first), (other_x, second) = start(device), start(DEVICE if device == "cpu" else "cpu")
        steps(first[0], x, first[1], 5)
        for source, target in zip(first, second, strict=True):
            target.load_state_dict(moved(source.state_dict(), device))
        steps(second[0], other_x, second[1], 5)
        return second[0].state_dict(), second[2].metrics()

    assert_same_on_both(run, 5e-3)


def test_summary_bounds_and_compact(limits):
    def run(device):
        model, x = cnn(device)
        certified = torchreg.CertifiedLoss(0.1)(model, x, torch.tensor([0, 1, 2, 0]).to(device))
        certified.backward()
        radius = torchreg.certified_radius(model, x)
        assert radius.device == x.device
        bounds = torchreg.lipschitz_bound(model, SHAPE), torchreg.lipschitz_lower_bound(model, x), radius
        sigmas = [record["sigma"] for shape in (None, SHAPE) for record in torchreg.summary(model, shape)]
        slope = torchreg.GradientPenalty()(model, x)
        model[1].weight.data[::2] = model[4].weight.data[::3] = 0
        smaller = torchreg.compact(model, SHAPE, verbose=False).state_dict()
        return bounds, sigmas, certified, slope, smaller, torchreg.load_compact(model, smaller)(x)

    assert_same_on_both(run, 2e-3)


def test_the_bound_is_exactly_as_sound_without_float64():
    model = cnn("cpu")[0]
    with like_mps():
        assert torchreg.lipschitz_bound(copy.deepcopy(model).to(DEVICE), SHAPE) == torchreg.lipschitz_bound(
            model, SHAPE
        )


@pytest.mark.parametrize("rank", [0, 1, 5, 64])
def test_the_estimate_follows_a_matrix_of_any_rank_in_float32(rank):
    weight = torch.randn(64, rank) @ torch.randn(rank, 300) / 30
    penalty, layer = SpectralNorm(squared=False), nn.Linear(300, 64).to(DEVICE)
    with like_mps():
        for _ in range(30):
            weight += 0.002 * bool(rank) * torch.randn(64, 1) @ torch.randn(1, 300) / 10
            layer.weight.data = weight.to(DEVICE)
            assert penalty(layer).item() == pytest.approx(
                torch.linalg.matrix_norm(weight, 2).item(), rel=3e-3
            )


class OnTheDevice(lightning.Trainer):
    def __init__(self, **options):
        own = {"strategy": SingleDeviceStrategy(DEVICE), "accelerator": "cpu", "enable_progress_bar": False}
        super().__init__(**options | own | {"max_epochs": min(options["max_epochs"], 8)})
        self.strategy.accelerator.setup_device = lambda device: None


def test_the_readme_s_examples(limits, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path), monkeypatch.setattr(lightning, "Trainer", OnTheDevice)
    *plain, in_lightning = blocks(ROOT / "README.md", "python")
    with torch.device(DEVICE):
        exec("".join(plain).replace("range(500)", "range(130)"), scope := {"__name__": __name__})
    assert scope["model"][0].weight.device == DEVICE and "keep_best chose" in scope["handle"].report()
    exec(in_lightning, {"__name__": __name__})


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_lightning_ends_on_its_best_checkpoint(is_interrupted, limits, tmp_path):
    saver, module = (
        ModelCheckpoint(tmp_path, monitor="val_loss"),
        test_lightning_best.Logs(val_loss=nn.functional.cross_entropy),
    )
    callbacks = [
        line := torchreg.lightning.Regularize(keep_best=True),
        torchreg.lightning.Curves(None),
        saver,
    ]
    callbacks += [test_lightning_best.failing(OSError, 20)] * is_interrupted
    with pytest.raises(OSError) if is_interrupted else nullcontext():
        OnTheDevice(max_epochs=8, callbacks=callbacks, logger=False).fit(module, project.Data())
    line.handles[0].load_best()
    assert_close(
        torch.load(saver.best_model_path, "cpu", weights_only=False)["state_dict"], module.cpu().state_dict()
    )
    assert saver.best_model_score == pytest.approx(classes.whole(module))


def test_the_hugging_face_trainer(limits, tmp_path, monkeypatch):
    placed = property(lambda arguments: arguments._setup_devices and DEVICE)
    monkeypatch.setattr(transformers_support.transformers.TrainingArguments, "device", placed)
    monkeypatch.setattr("accelerate.Accelerator.device", DEVICE)
    callbacks = torchreg.transformers.Regularize(keep_best=True), torchreg.transformers.Curves(None)
    fitter = test_transformers_best.trainer(
        tmp_path, *callbacks, max_steps=9, save_strategy="no", optim="adamw_torch"
    )
    fitter.train()
    assert fitter.model.net[0].weight.device == DEVICE
    assert classes.kept(callbacks[0].handles[0])["loss"] == pytest.approx(fitter.evaluate()["eval_loss"])


def line(device, task=classes, **options):
    model = task.network().to(device)
    optimizer = optim.Adam(model.parameters(), 0.01, **options)
    validation = [on(device, batch) for batch in ridge.batches(task.VAL, 64)]
    return model, optimizer, torchreg.regularize(model, optimizer, validation, task.loss, keep_best=True)


def test_the_line_resumes_on_the_other_device(limits):
    def run(device):
        other = DEVICE if device == "cpu" else "cpu"
        first, second = line(device), line(other)
        classes.fit(*first[:2], 12, examples=on(device, classes.TRAIN))
        for source, target in zip(first, second, strict=True):
            target.load_state_dict(moved(source.state_dict(), device))
        classes.fit(*second[:2], range(12, 24), examples=on(other, classes.TRAIN))
        second[2].load_best()
        return classes.kept(second[2])["loss"]

    assert_same_on_both(run, 2e-3)


def test_noise_is_the_same_in_each_check_and_training_s_own_stays():
    def noisy(model, batch):
        return classes.loss(model, (batch[0] + torch.randn_like(batch[0]), batch[1]))

    def drawing(rows):
        return rows[0][0].to(DEVICE) + torch.rand((), device=DEVICE), rows[0][1].to(DEVICE)

    torch.manual_seed(0)
    expected, loader = torch.rand(3, device=DEVICE), DataLoader([classes.VAL] * 12, collate_fn=drawing)
    curves = torchreg.Curves(classes.network().to(DEVICE), noisy, train=loader, validation=loader)
    first = curves.log(0)
    assert torch.rand(3, device=DEVICE).equal(expected) and curves.log(1) == first


def test_batches_that_are_left_on_the_cpu_are_named():
    model = classes.network().to(DEVICE)
    with pytest.raises(ValueError, match="The batch is on cpu and the model on sim:0"):
        torchreg.keep_best(model, optim.SGD(model.parameters()), [classes.VAL], classes.loss)


def waits_in(action):
    syncs.clear()
    action()
    return {key: count for key, count in syncs.items() if key[1] != "user"}


def scaled_step(optimizer):
    """As a GradScaler steps a fused optimizer."""
    optimizer.grad_scale, optimizer.found_inf = torch.ones((), device=DEVICE), torch.zeros((), device=DEVICE)
    optimizer.step()


WEIGHT_HOOKS = [
    (kind, mode)
    for kind in (L1, L2, torchreg.ElasticNet, torchreg.GroupLasso, partial(torchreg.MCP, threshold=0.1))
    for mode in ("gradient", "decoupled", "proximal")
]
WEIGHT_HOOKS += [
    (kind, "gradient")
    for kind in (
        SpectralNorm,
        partial(SpectralNorm, conv="reshape", every=4),
        partial(SpectralNorm, input_shape=SHAPE),
        torchreg.FeatureLasso,
        torchreg.Orthogonal,
        partial(torchreg.Box, low=0.0),
    )
]


@pytest.mark.parametrize(("kind", "mode"), WEIGHT_HOOKS)
def test_a_weight_penalty_s_hook_never_waits(kind, mode, limits):
    model, x = cnn(DEVICE)
    attach(kind(1e-3), model, optimizer := optim.Adam(model.parameters()), mode=mode)
    steps(model, x, optimizer, 1)
    assert not waits_in(lambda: steps(model, x, optimizer, 5))


@pytest.mark.parametrize("per", ["example", "token"])
@pytest.mark.parametrize("penalty", [L1(), L2() + L1(), torchreg.ZLoss()])
def test_activity_never_waits(penalty, per):
    model = nn.Sequential(nn.Linear(3, 4)).to(DEVICE)
    term, mask = torchreg.Activity(penalty, model, "0", per=per), (torch.rand(2, 5) < 0.6).to(DEVICE)
    model(torch.randn(2, 5, 3).to(DEVICE))
    assert not waits_in(lambda: term(mask).backward())


@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize("task", [classes, ridge])
def test_the_line_waits_only_in_probes_and_checks(task, is_scaled):
    (model, optimizer, handle), parts = (
        line(DEVICE, task, fused=is_scaled),
        ridge.batches(on(DEVICE, task.TRAIN), 24),
    )
    model.register_forward_hook(lambda module, *_: LOOKS.extend([1] * (not module.training)))
    total = 0
    for step in range(400):
        LOOKS.clear(), optimizer.zero_grad()
        task.loss(model, parts[step % len(parts)]).backward()
        waits = waits_in(partial(scaled_step, optimizer) if is_scaled else optimizer.step)
        assert LOOKS or not waits or step < 4, step
        total += sum(waits.values()) * (step >= 100)
    assert handle.strength > 0 and total <= (0.55 if is_scaled else 0.5) * 300


LOOKS = []
