"""One best model in the Hugging Face Trainer."""

import copy
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from transformers.modelcard import parse_log_history

from tests import transformers_support
from tests.test_docs import ROOT, blocks
from tests.validation.classes import TRAIN, VAL, accuracy, network, whole
from tests.validation.test_curves import drawn
from torchreg.transformers import Curves, KeepBest, Regularize


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x, labels):
        return {"loss": nn.functional.cross_entropy(logits := self.net(x), labels), "logits": logits}


def rows(examples):
    return [{"x": x, "labels": y} for x, y in zip(*examples, strict=True)]


def trainer(folder, *callbacks, evaluation=None, **options):
    defaults = {"eval_strategy": "epoch", "save_strategy": "epoch", "max_steps": 45, "learning_rate": 0.03}
    defaults |= {"per_device_train_batch_size": 16, "per_device_eval_batch_size": 64}
    fitter = transformers_support.trainer(folder, *callbacks, model=Model(), **defaults | options)
    fitter.train_dataset, fitter.eval_dataset = rows(TRAIN), evaluation or rows(VAL)
    fitter.compute_metrics = lambda found: {
        "accuracy": (found.predictions.argmax(1) == found.label_ids).mean()
    }
    return fitter


def assert_in_its_best_checkpoint(fitter):
    stored = load_file(f"{fitter.state.best_model_checkpoint}/model.safetensors")
    assert_close(stored, dict(fitter.model.state_dict()), atol=0, rtol=0)


@pytest.mark.slow
def test_the_manual_s_recipe(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(
        next(b for b in blocks(ROOT / "docs/recipes.md", "python") if "metric_for_best_model" in b),
        scope := {},
    )
    printed = re.search(r"by eval_f1, .*: eval_f1 ([\d.]+)", capsys.readouterr().out)[1]
    torch.save(torch.stack([row["input_ids"] for row in scope["validation"]]), "ids.pt")
    code = """import sys, torch, transformers
model = transformers.AutoModelForSequenceClassification.from_pretrained(sys.argv[1])
torch.save(model(torch.load("ids.pt")).logits.detach(), "logits.pt")"""
    subprocess.run(
        [sys.executable, "-c", code, (state := scope["trainer"].state).best_model_checkpoint], check=True
    )
    labels = [int(row["labels"]) for row in scope["validation"]]
    found = scope["metrics"](transformers.EvalPrediction(torch.load("logits.pt").numpy(), labels))["f1"]
    assert f"{found:.4g}" == printed and found == pytest.approx(state.best_metric)
    assert found >= max(entry.get("eval_f1", 0) for entry in state.log_history)


@pytest.mark.parametrize("metric", ["accuracy", "loss"])
def test_the_metric_has_the_last_word_and_nothing_else_changes(metric, tmp_path):
    ends = []
    for name, ours in (("plain", []), ("kept", [KeepBest()])):
        stopper = transformers.EarlyStoppingCallback(6)
        options = {"load_best_model_at_end": True, "metric_for_best_model": metric, "save_total_limit": 2}
        (fitter := trainer(tmp_path / name, stopper, *ours, **options)).train()
        logged = [entry[f"eval_{metric}"] for entry in fitter.state.log_history if "eval_loss" in entry]
        files = {
            path.parent.name: load_file(path) for path in (tmp_path / name).glob("checkpoint-*/*.safetensors")
        }
        ends.append([logged, files])
    assert_close(*ends, atol=0, rtol=0)
    assert_in_its_best_checkpoint(fitter)
    assert (own := fitter.evaluate()[f"eval_{metric}"]) == pytest.approx(fitter.state.best_metric)
    assert own >= max(logged) if metric == "accuracy" else own < min(logged)


def test_the_set_that_the_metric_names_chooses(tmp_path):
    sets = {"other": rows((VAL[0], (VAL[1] + 1) % 4)), "task": rows(VAL)}
    options = {"load_best_model_at_end": True, "metric_for_best_model": "eval_task_loss"}
    (fitter := trainer(tmp_path, Regularize(keep_best=True), Curves(), evaluation=sets, **options)).train()
    logged = {e["step"]: e["eval_task_loss"] for e in fitter.state.log_history if "eval_task_loss" in e}
    assert fitter.state.best_metric == pytest.approx(
        whole(fitter.model.net)
    ) and fitter.state.best_metric < min(logged.values())
    assert drawn(tmp_path / "runs/validation")["loss"] == pytest.approx(logged)


def test_after_ctrl_c(tmp_path, capsys):
    class Interrupt(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **parts):
            if state.global_step == 31:
                raise KeyboardInterrupt

    fitter = trainer(tmp_path, KeepBest(), Interrupt(), metric_for_best_model="accuracy")
    with pytest.raises(KeyboardInterrupt):
        fitter.train()
    assert_in_its_best_checkpoint(fitter)
    assert f"eval_accuracy {accuracy(fitter.model.net):.4g}" in capsys.readouterr().out
    assert "_run_epoch" not in vars(fitter)


def test_a_language_model_s_curves_are_means_over_tokens(tmp_path):
    ids = torch.randint(30, (32, 8))
    texts = [
        {"input_ids": row, "labels": torch.where(torch.arange(8) >= (7 if i < 16 else 1), row, -100)}
        for i, row in enumerate(ids)
    ]
    sizes = {
        "per_device_train_batch_size": 32,
        "per_device_eval_batch_size": 4,
        "gradient_accumulation_steps": 1,
    }
    fitter = transformers_support.trainer(
        tmp_path, Curves(), KeepBest(), eval_strategy="steps", eval_steps=4, **sizes
    )
    fitter.train_dataset = fitter.eval_dataset = texts
    fitter.train()
    assert drawn(tmp_path / "runs/validation")["gap"] == pytest.approx({4: 0, 8: 0}, abs=1e-5)
    assert f"{fitter.evaluate()['eval_loss']:.4g}" in fitter.pop_callback(KeepBest).handles[0].report()


def test_a_point_at_the_start_no_nameless_column_and_a_folder_for_each_run(tmp_path):
    for name in ("runs", "runs-2"):
        (fitter := trainer(tmp_path, Curves(), eval_on_start=True, max_steps=6)).train()
        assert list(drawn(tmp_path / name / "validation")["accuracy"]) == [0, 3, 6]
    assert all(all(line) for line in parse_log_history(fitter.state.log_history)[1])


@pytest.mark.parametrize(
    ("event", "prefix"), [("on_epoch_end", "eval"), ("on_epoch_end", "train"), ("on_evaluate", "train")]
)
def test_an_evaluation_of_other_data_is_not_taken_for_the_validation(event, prefix, tmp_path):
    def evaluate(args, state, control, metrics=("eval_loss",), **parts):
        before = copy.copy(control)
        if "eval_loss" in metrics:
            fitter.evaluate(rows(TRAIN), metric_key_prefix=prefix)
        return before

    setattr(other := transformers.TrainerCallback(), event, evaluate)
    ends = []
    for name, own in (("plain", []), ("other", [other])):
        ours = KeepBest(), Curves(None)
        (fitter := trainer(tmp_path / name, *own, *ours, metric_for_best_model="accuracy")).train()
        points = [entry for entry in fitter.state.log_history if "curves/train/loss" in entry]
        ends.append(
            [fitter.model.state_dict(), [each.get("curves/validation/accuracy", 0) for each in points]]
        )
    assert_close(*ends, atol=0, rtol=0)
    assert all(ends[0][1])


def test_what_a_trainer_s_own_class_notes_stays_its_own(tmp_path):
    class Noting(transformers.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            self.meter.examples += len(inputs["labels"])
            return super().compute_loss(model, inputs, *args, **kwargs)

        def evaluate(self, *args, **kwargs):
            self.state.log_history.append({"step": self.state.global_step, "seen": self.meter.examples})
            return super().evaluate(*args, **kwargs)

    notes = []
    for name, ours in (("plain", []), ("kept", [Regularize(keep_best=True), Curves(None)])):
        fitter = trainer(tmp_path / name, *ours, metric_for_best_model="accuracy")
        fitter.__class__, fitter.meter = Noting, SimpleNamespace(examples=0)
        fitter.train()
        notes.append([entry for entry in fitter.state.log_history if "seen" in entry])
    assert notes[0] == notes[1] != []


@pytest.mark.parametrize("reads", [False, True])
def test_what_a_metric_writes_to_the_output_folder_stays_as_without_the_callback(reads, tmp_path):
    fitter = trainer(tmp_path, KeepBest(), metric_for_best_model="accuracy", max_steps=18)
    (tmp_path / "eval").mkdir(), (tmp_path / "labels.txt").touch()

    def metrics(found, compute=fitter.compute_metrics):
        Path(fitter.args.output_dir, "labels.txt").read_text() if reads else None
        with Path(fitter.args.output_dir, "eval", "steps.txt").open("a") as file:
            print(fitter.state.global_step, file=file)
        return compute(found)

    fitter.compute_metrics = metrics
    fitter.train()
    steps = [str(entry["step"]) for entry in fitter.state.log_history if "eval_loss" in entry]
    assert (tmp_path / "eval/steps.txt").read_text().split() == steps
    assert ("only the trainer's own" in fitter.pop_callback(KeepBest).handles[0].report()) == reads
    assert fitter.state.best_metric == pytest.approx(accuracy(fitter.model.net))
