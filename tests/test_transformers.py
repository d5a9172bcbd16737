"""With the real Trainer, on a tiny GPT-2."""

import math
import subprocess
import sys

import pytest
import torch
import transformers

import torchreg
from tests.support import assert_same_weights, matrices
from tests.transformers_support import trainer
from torchreg.schedules import Auto
from torchreg.transformers import Constrain, Regularize


def test_decoupled_l2_equals_the_trainers_weight_decay_and_is_logged(tmp_path):
    class Reporter(transformers.TrainerCallback):
        def on_log(self, *args, logs, **kwargs):
            reported.update(logs)

    reported = {}
    hooked = trainer(tmp_path, Reporter(), Regularize(torchreg.L2(0.25), mode="decoupled"))
    plain = trainer(tmp_path, weight_decay=0.5)
    for each in (hooked, plain):
        torch.manual_seed(0)  # for dropout
        each.train()
    # Not the biases: a key's has no true gradient, and Adam amplifies its rounding.
    torch.testing.assert_close(matrices(hooked.model), matrices(plain.model), atol=1e-5, rtol=0)
    assert reported["penalty/L2/value"] == pytest.approx(torchreg.L2(0.25)(hooked.model).item())
    assert hooked.state.log_history[0].keys() >= {"loss", "penalty/L2/strength", "penalty/sparsity"}


@pytest.mark.parametrize("bf16", [False, True])
def test_auto_and_a_constraint_resume_exactly(tmp_path, bf16):
    def fitted(**options):
        auto = Regularize(torchreg.L2() + torchreg.SpectralNorm(), mode="decoupled", schedule=Auto(every=2))
        fitter = trainer(tmp_path, auto, Constrain(torchreg.L2(), bound=1.0, per="unit"), bf16=bf16)
        fitter.train(**options)
        return fitter.model, auto.handles[0]

    (unbroken, first), (resumed, second) = (
        fitted(),
        fitted(resume_from_checkpoint=str(tmp_path / "checkpoint-3")),
    )
    assert_same_weights(unbroken, resumed, 0)
    assert (first.step, first.strength) == (8, second.strength)
    assert first.state_dict()["controller"] == second.state_dict()["controller"]


def test_auto_needs_an_evaluation_set(tmp_path):
    with pytest.raises(ValueError, match="eval_dataset"):
        trainer(tmp_path, Regularize(torchreg.L2(), schedule=Auto()), evaluates=False).train()


def test_importing_torchreg_needs_torch_alone():
    check = (
        "import sys; sys.modules.update(numpy=None, tqdm=None); import torchreg; assert "
        "torchreg.__version__; assert not "
        "{'transformers', 'peft', 'lightning', 'pandas', 'scipy', 'triton', 'tensorboard'} & "
        "set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_with_no_penalty_it_chooses_and_reports(tmp_path, capsys):
    trainer(tmp_path, Regularize(), save_strategy="no").train()
    printed = capsys.readouterr().out
    assert "L2 (decoupled) with Auto: 8 steps" in printed and "too short to tell" in printed


def test_probes_stay_out_of_a_subclass_s_metrics(tmp_path):
    class Recording(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            self.metrics["train" if model.training else "eval"].append(1)
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    fitter = trainer(tmp_path, Regularize(), kind=Recording, save_strategy="no")
    fitter.metrics = {"train": [], "eval": []}
    fitter.train()
    assert fitter.metrics == {"train": [1] * 16, "eval": []}


def test_a_loss_function_gets_the_number_of_items(tmp_path):
    def summed(outputs, labels, num_items_in_batch):
        logits = outputs.logits[:, :-1].transpose(1, 2)
        return torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="sum") / num_items_in_batch

    fitter = trainer(tmp_path, callback := Regularize(), save_strategy="no")
    fitter.compute_loss_func = summed
    fitter.train()
    assert callback.handles[0].state_dict()["controller"]["history"][0][1] == pytest.approx(
        math.log(30) * 7 / 8, rel=0.15
    )
