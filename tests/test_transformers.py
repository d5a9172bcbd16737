"""With the real Trainer, on a tiny GPT-2."""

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
    assert (first.step, first.strength) == (8, second.strength) and first.strength > 0


def test_auto_needs_an_evaluation_set(tmp_path):
    with pytest.raises(ValueError, match="eval_dataset"):
        trainer(tmp_path, Regularize(torchreg.L2(), schedule=Auto()), evaluates=False).train()


def test_importing_torchreg_imports_no_framework():
    check = (
        "import sys, torchreg; assert not {'transformers', 'peft', 'lightning', 'pandas'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
