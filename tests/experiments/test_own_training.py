"""A LightningModule with its own steps, `--auto`, the verdict, and `compare` from Python."""

import json
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader

import torchreg_experiments
from tests.experiments import users_code
from tests.experiments.test_table import clean
from tests.lightning_support import trainer
from torchreg_experiments import config as settings
from torchreg_experiments.cli import main
from torchreg_experiments.results import verdict
from torchreg_experiments.training.arms import Arm


@pytest.mark.parametrize("name", ["MultiLabel", "Manual", "Busy", "Indirect"])
def test_a_module_is_trained_as_lightning_trains_it(compare, name):
    (run,) = compare(f"--model=mine.{name}", "--only=[none]")["runs"]
    lightning.seed_everything(0, verbose=False)
    options = {"max_steps": -1, "max_epochs": 2, "num_sanity_val_steps": 0, "logger": TensorBoardLogger(".")}
    trainer(**options).fit(module := getattr(users_code, name)())
    batch = torch.utils.data.default_collate(users_code.records(37, 2))
    outputs = module.eval().net(batch["features"])
    expected = torch.nn.functional.binary_cross_entropy_with_logits(outputs, batch["labels"])
    assert run["test_loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_a_busy_module_is_monitored_and_comes_back_trained():
    flags = {"epochs": 3, "seeds": [0], "only": ["none", "auto"], "monitor": "val_loss"}
    result = torchreg_experiments.compare(model=users_code.Busy, **flags)
    batch = torch.utils.data.default_collate(users_code.records(37, 2))
    loss = torch.nn.functional.binary_cross_entropy_with_logits(
        result.model.net(batch["features"]), batch["labels"]
    )
    winner = min(result.runs, key=lambda run: run["best"]["val_monitor"])
    assert result.best == winner["arm"] and "one seed shows no spread" in result.text
    assert winner["best"]["test_monitor"] == pytest.approx(loss.item(), rel=1e-5)
    assert {path.name for path in Path().iterdir()} == {"mine.py", "runs"}


def test_arms_are_paired_and_their_curves_hold_no_penalty(compare):
    arms = "arms: {none: {}, nil: {penalty: {class_path: L2, init_args: {strength: 0}}}, l2: {penalty: L2}}"
    none, nil, l2 = compare("--model=mine.MultiLabel", config=arms)["runs"]
    assert none["history"] == nil["history"]
    assert none["train_loss"] < l2["train_loss"] < 0.8  # with its penalty it would be over 2


def test_a_monitor_decides_tuning_stopping_and_the_table(compare, refusal, capsys):
    assert "It logs: 'val_acc'" in refusal("--model=mine.MultiLabel", "--monitor=acc")
    results = compare(
        "--model=mine.MultiLabel", "--monitor=val_acc", "--only=[none,l2]", "--tune", "--tune-seeds=[7]"
    )
    assert results["config"]["monitor_mode"] == "max"
    chosen = next(trial for trial in results["trials"] if trial["value"] == results["tuned"]["l2"]["value"])
    assert chosen["val_monitor"] == max(trial["val_monitor"] for trial in results["trials"])
    assert (
        results["runs"][0]["best"]["val_monitor"] == max(results["runs"][0]["history"]["monitor/val"]) > 0.7
    )
    assert "with the best val_acc" in capsys.readouterr().out


@pytest.mark.slow
def test_the_default_arms_find_their_own_strength_on_dict_batches(compare, capsys):
    results = compare("--model=mine.MultiLabel")
    assert "The lipschitz arm is left out" in capsys.readouterr().out
    assert all(("auto" in run) == (run["arm"] != "none") for run in results["runs"])


@pytest.mark.slow
def test_auto_on_the_digits(compare, capsys):
    none, l2 = compare("--only=[none,l2]", "--epochs=100", "--label-noise=0.2", "--lr=0.003")["runs"]
    assert l2["test_loss"] < 0.75 * none["test_loss"]
    assert l2["auto"]["strengths"]["L2"][-1] == pytest.approx(l2["strength"], rel=0.5)
    assert Path("out/strengths.png").read_bytes().startswith(b"\x89PNG")
    assert "Regularize(penalty, schedule=torchreg.schedules.Auto())" in capsys.readouterr().out


def test_the_weight_decay_arm_is_adamw():
    arm = Arm.parse("weight-decay", settings.read_default_arms()["weight-decay"], (5,))
    tasks = []
    for kind, decay in [(torch.optim.Adam, 0), (torch.optim.AdamW, 2 * arm.strength)]:
        lightning.seed_everything(0, verbose=False)
        tasks.append(task := users_code.MultiLabel())
        task.configure_optimizers = lambda task=task, kind=kind, decay=decay: kind(
            task.parameters(), weight_decay=decay
        )
        trainer(*([] if decay else [arm.callback(task)])).fit(task)
    torch.testing.assert_close(*(task.state_dict() for task in tasks))


@pytest.mark.parametrize(("release", "count"), [("0.1", 6), ("0.1-table", 7)])
def test_a_released_folder_with_the_default_arms_is_continued_as_it_is(capsys, release, count):
    stored = json.loads((Path(__file__).parents[1] / f"release/default-arms-{release}.json").read_text())
    folder = Path("runs", stored["folder"])
    folder.mkdir(parents=True)
    (folder / "results.json").write_text(text := json.dumps(stored["results"]))
    Path("table.csv").write_text(clean(), encoding="utf-8")
    data = ["--data=table.csv", "--target=kind"] if "table" in release else []
    main(["compare", "--epochs=1", "--seeds=[0]", *data, f"--out={folder}"])
    assert f"has {count} finished runs" in capsys.readouterr().out
    assert [path.read_text() for path in Path("runs").rglob("results.json")] == [text]
    with pytest.raises(SystemExit):
        main(["predict", str(folder), "table.csv"])
    assert "has no weights" in capsys.readouterr().err


def test_from_python_it_gives_what_the_command_gives(compare):
    flags = {"epochs": 2, "seeds": [0], "only": ("none", "l2")}
    threads, state = torch.get_num_threads(), torch.get_rng_state()
    data = users_code.Data()
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    result = torchreg_experiments.compare(model=lambda: users_code.Net(3), data=loaders, **flags)
    assert threads == torch.get_num_threads() and torch.equal(state, torch.get_rng_state())
    assert result.runs == compare("--model=mine.Net", "--data=mine.Data", "--only=[none,l2]")["runs"]
    assert f"Recommended: {result.best}" in str(result) and "At the last epoch" in repr(result)
    own = torchreg_experiments.compare(
        model=users_code.MultiLabel, data=DataLoader(users_code.records(40, 0), 8), **flags
    )
    assert (
        json.loads((own.folder / "results.json").read_text())["examples"].items()
        >= {"train": 29, "test": 6}.items()
    )
    with pytest.raises(ValueError, match="epohcs"):
        torchreg_experiments.compare(epohcs=2)


@pytest.mark.parametrize(
    ("spectral", "best", "sentence"),
    [
        ([0.3, 0.32], "spectral", "It beats weight decay by 0.14"),
        ([0.43, 0.45], "spectral", "No arm beats weight decay by more than the seeds' spread"),
        ([0.6, 0.7], "weight-decay", "No arm beats weight decay"),
    ],
)
def test_the_verdict(spectral, best, sentence):
    losses = {"none": [0.9, 0.9], "weight-decay": [0.43, 0.47], "spectral": spectral}
    runs = [
        {"arm": arm, "status": "finished", "best": {"val_loss": value}}
        for arm, values in losses.items()
        for value in values
    ]
    arms = [Arm.parse(name, settings.read_default_arms()[name], (5,)) for name in losses]
    ranked = verdict.ranking({"config": {"seeds": [0, 1]}, "runs": runs}, arms)
    assert ranked[0].arm.name == best
    assert sentence in verdict.verdict(ranked, verdict.Score.of({}))[1]
