import math
import statistics
from pathlib import Path

import pytest
import torch
from sklearn.metrics import accuracy_score, log_loss
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import sigma
from torchreg._core.terms import spectral
from torchreg_experiments.data.splits import Splits
from torchreg_experiments.results.snippet import code_of
from torchreg_experiments.studies.lab import noisy_digits
from torchreg_experiments.training import run as training
from torchreg_experiments.training import tuning


@pytest.fixture
def spectral_ratios(monkeypatch):
    """Each of SpectralNorm's estimates over the true norm."""
    ratios, estimate = [], spectral.estimate

    def recording(matrices, *rest):
        found = estimate(matrices, *rest)
        ratios.extend(f.sigma.item() / sigma(m.weight) for f, m in zip(found, matrices.values(), strict=True))
        return found

    monkeypatch.setattr(spectral, "estimate", recording)
    return ratios


@pytest.mark.slow
def test_the_default_overfits_and_every_penalty_cures_it(compare, capsys):
    results = compare("--epochs", "120")
    plain, *others = results["runs"]
    assert [run["arm"] for run in others] == [
        "weight-decay",
        "l2",
        "l1",
        "elastic-net",
        "spectral",
        "lipschitz",
        "auto",
    ]
    assert plain["train_loss"] < 0.05
    unpenalised = compare("--epochs=120", "--only=[none]", "--seeds=[0,1,2]", out="plain")["runs"]
    curves = torch.tensor([run["history"]["loss/test"] for run in unpenalised])
    assert curves[:, -1].mean() >= 1.25 * curves.amin(1).mean()
    assert all(run["test_loss"] < plain["test_loss"] for run in others)
    assert min(run["test_loss"] for run in others) <= 0.97 * plain["best"]["test_loss"]
    assert others[-1]["test_loss"] <= plain["best"]["test_loss"]
    assert others[2]["sparsity"] >= 0.7
    assert plain["best"]["val_loss"] == min(plain["history"]["loss/val"])
    assert Path("out/curves.png").read_bytes().startswith(b"\x89PNG")
    printed = capsys.readouterr()
    assert "flipped" not in printed.out
    assert "tensorboard --logdir out" in printed.out
    assert "(constant)" in printed.out and "torchreg.lightning.Regularize(keep_best=True)" in printed.out
    assert printed.err == ""


@pytest.mark.slow
def test_the_spectral_estimates_keep_up(compare, spectral_ratios):
    flipped = Path(__file__).parents[2] / "experiments/presets/flipped.yaml"
    compare(f"--config={flipped}", "--only=[spectral]", "--epochs=100")
    assert len(spectral_ratios) == (500 + 100) * 3  # in each step, and for the pull in each epoch
    assert 0.975 <= min(spectral_ratios) <= max(spectral_ratios) <= 1 + 1e-5
    assert all(statistics.median(spectral_ratios[layer::3]) >= 0.99 for layer in range(3))


def test_events_hold_the_data_loss_apart_from_the_penalty(compare, monkeypatch):
    models, ready = [], training.ready_model
    monkeypatch.setattr(training, "ready_model", lambda *args: models.append(ready(*args)) or models[-1])
    (run,) = compare("--only=[l2]")["runs"]
    x, y = noisy_digits().test[torch.arange(1197)]
    chances = models[-1](x).detach().double().softmax(1)
    assert run["test_loss"] == pytest.approx(log_loss(y, chances))
    assert run["test_accuracy"] == pytest.approx(accuracy_score(y, chances.argmax(1)))
    events = EventAccumulator("out/l2/seed-0").Reload()
    for tag, values in run["history"].items():
        assert [(e.step, e.value) for e in events.Scalars(tag)] == [
            (epoch, pytest.approx(value)) for epoch, value in enumerate(values, 1)
        ]
    assert [e.value for e in events.Scalars("penalty/L2/strength")] == pytest.approx([run["strength"]] * 2)
    histogram = events.Histograms("weights/1.weight")[-1].histogram_value
    assert sum(histogram.bucket) == histogram.num == 64 * 128
    assert histogram.max == pytest.approx(models[-1][1].weight.max().item())
    assert "custom_scalars__config__" in events.Tags()["tensors"]
    assert events.PluginTagToContent("hparams")


def test_arms_of_a_seed_are_paired_and_seeds_differ(compare):
    config = "arms: {a: {}, b: {penalty: {class_path: SpectralNorm, init_args: {strength: 0}}}}"
    a, b, other, _ = compare("--seeds=[0,1]", config=config)["runs"]
    assert a["history"] == b["history"] != other["history"]


def test_splits_are_disjoint_and_a_fifth_of_the_labels_is_flipped():
    problem = noisy_digits()
    splits = Splits(problem, 0)
    rows = [part.examples.rows.tolist() for part in splits._splits.values()]
    assert sorted(row for part in rows for row in part) == list(range(1797))
    ((_, noisy),) = splits.evaluation_batches("train")
    assert (noisy != problem.pool.fetch(torch.tensor(rows[0]))[1]).sum() == 60


ARMS = """
arms:
  sum:
    penalty:
      class_path: Sum
      init_args:
        penalties:
          - {class_path: L1, init_args: {strength: 1e-3, include: "1.*"}}
          - {class_path: torchreg.Orthogonal, init_args: {strength: 1e-3, include: torch.nn.Linear}}
    mode: proximal
  prior:
    penalty:
      class_path: Prior
      init_args:
        strength: 0.01
        distribution: {class_path: torch.distributions.Laplace, init_args: {loc: 0.0, scale: 1.0}}
  start: {penalty: {class_path: L2SP, init_args: {strength: 0.1}}, mode: decoupled}
  max-norm: {penalty: L2, bound: 0.1, per: unit}
  budget:
    penalty: {class_path: GroupLasso, init_args: {strength: 1e-3, by: input}}
    schedule: {class_path: Budget, init_args: {omega: 100}}
  mcp: {penalty: {class_path: MCP, init_args: {strength: 1e-3, threshold: 0.1}}, mode: proximal}
  none:
"""


def test_any_arm_trains_and_its_code_runs(compare):
    results = compare(config=ARMS)
    assert len({run["train_loss"] for run in results["runs"]}) == 7
    problem = noisy_digits()
    for name, spec in results["config"]["arms"].items():
        if spec:
            model = training.ready_model(problem, 0)
            scope = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
            exec("\n".join(code_of(training.Arm.of(name, spec))), scope)
            assert scope["penalty"](model).isfinite()


def test_a_diverging_arm_is_reported_and_the_rest_go_on(compare, capsys):
    config = (
        "{optimizer: sgd, arms: {wild: {penalty: {class_path: L2, init_args: {strength: 1e9}}}, none: {}}}"
    )
    wild, plain = compare(config=config)["runs"]
    assert (wild["status"], wild["test_loss"], plain["status"]) == ("diverged", None, "finished")
    assert "wild diverged on seeds [0]" in capsys.readouterr().out


@pytest.mark.slow
def test_precision_is_a_flag(compare, device):
    arms = "--only=[l1,spectral,lipschitz]"
    plain = [run["test_loss"] for run in compare(arms)["runs"]]
    for precision in ("bf16-mixed", "bf16-true", "64-true"):
        flags = f"--trainer.precision={precision}", f"--trainer.accelerator={device.type}"
        for run, loss in zip(compare(arms, *flags, out=precision)["runs"], plain, strict=True):
            assert run["test_loss"] == pytest.approx(loss, rel=0.05), precision
            assert run["test_loss"] != loss, precision


@pytest.mark.slow
def test_tuning_chooses_on_validation_and_reports_on_fresh_seeds(compare, capsys):
    results = compare("--tune", "--only=[none,l2]", "--tune-seeds=[7]")
    best = min(results["trials"], key=lambda trial: trial["val_loss"])
    assert {trial["seed"] for trial in results["trials"]} == {7}
    assert (results["runs"][1]["seed"], results["runs"][1]["strength"]) == (0, best["value"])
    assert Path("out/tuning.png").exists()
    assert f"penalty = torchreg.L2(strength={best['value']})" in capsys.readouterr().out.splitlines()[-3]


@pytest.mark.parametrize("optimum", [1e-6, 3e-4, 1e-3, 0.9])
def test_the_search_widens_to_an_optimum_outside_its_first_range(optimum):
    value, at_edge = tuning.search(lambda value: math.log(value / optimum) ** 2, 1e-3)
    assert abs(math.log10(value / optimum)) <= 0.14
    assert not at_edge


def test_the_search_leaves_divergence_and_admits_an_edge():
    assert tuning.search(lambda value: math.inf if value > 2e-5 else -value, 1e-3) == (1.8e-5, False)
    assert tuning.search(lambda value: value, 1e-3)[1]
