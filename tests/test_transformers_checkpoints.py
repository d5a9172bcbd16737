"""Each way in which the Trainer writes or reads a checkpoint."""

import os
import shutil
import signal
from multiprocessing import get_context
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from transformers.trainer_jit_checkpoint import CheckpointManager
from transformers.trainer_utils import HPSearchBackend

import torchreg
from tests.hooks.ranks import HAS_CUDA
from tests.support import assert_same_weights
from tests.transformers_support import Regression, gpt2, trainer
from torchreg.schedules import TargetSparsity
from torchreg.transformers import Constrain, Regularize


def holding(folder, *callbacks, steps=2, **options):
    held = Regularize(torchreg.L1(), mode="proximal", schedule=TargetSparsity(0.3, hold=True, steps=steps))
    return trainer(folder, held, *callbacks, model=Regression(), **options)


def assert_resumes(checkpoint, **options):
    (fitter := holding(checkpoint.parent / "again", **options)).train(resume_from_checkpoint=str(checkpoint))
    assert torchreg.sparsity(fitter.model) == 0.3
    assert fitter.pop_callback(Regularize).handles[0].step == 8


class At(transformers.TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **parts):
        if state.global_step == self.step:
            self.action()


@pytest.mark.parametrize(
    "options", [{}, {"save_only_model": True}, {"restore_callback_states_from_checkpoint": True}]
)
def test_an_ordinary_checkpoint(tmp_path, options):
    holding(tmp_path, **options).train()
    assert_resumes(tmp_path / "checkpoint-3", **options)


def test_a_new_callback_starts_and_a_renamed_one_is_refused(tmp_path):
    trainer(tmp_path, model=Regression()).train()
    holding(tmp_path).train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    renamed = trainer(tmp_path, Regularize(torchreg.L1(), name="other"), model=Regression())
    with pytest.raises(ValueError, match="former name"):
        renamed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-6"))


@pytest.mark.parametrize("is_new", [False, True])
def test_ctrl_c_leaves_no_hook_at_work(tmp_path, is_new):
    def interrupt():
        raise KeyboardInterrupt

    fitter = trainer(tmp_path, old := Regularize(torchreg.L2()), At(8, interrupt), model=Regression())
    with pytest.raises(KeyboardInterrupt):
        fitter.train()
    first, fitter.args.max_steps = old.handles[0], 5
    if is_new:
        fitter.remove_callback(old), fitter.add_callback(Regularize(torchreg.L2()))
    fitter.train()
    assert (first.step, fitter.pop_callback(Regularize).handles[0].step) == (8, 5)


def test_a_checkpoint_on_a_signal(tmp_path):
    save = At(4, lambda: CheckpointManager(fitter).execute_jit_checkpoint())
    (fitter := holding(tmp_path, save, save_strategy="no")).train()
    assert_resumes(tmp_path / "checkpoint-4")


def test_a_ray_trial_s_checkpoint(tmp_path):
    (fitter := holding(tmp_path, At(4, lambda: fitter._tune_save_checkpoint(str(tmp_path / "ray"))))).train()
    assert_resumes(tmp_path / "ray" / "checkpoint-4")


def test_a_search_s_trial(tmp_path, monkeypatch):
    fitter = holding(tmp_path)
    fitter.hp_search_backend, fitter.hp_name = HPSearchBackend.OPTUNA, None
    monkeypatch.setattr(fitter, "_hp_search_setup", lambda trial: setattr(fitter, "_trial", trial))
    monkeypatch.setattr("transformers.integrations.hp_params", lambda trial: {})
    fitter.train(trial=SimpleNamespace(number=7))
    assert_resumes(tmp_path / "run-7" / "checkpoint-3")


def test_what_a_push_to_the_hub_would_upload(tmp_path, monkeypatch):
    fitter = holding(tmp_path / "own")
    fitter.args.push_to_hub = True
    monkeypatch.setattr(
        fitter,
        "_push_from_checkpoint",
        lambda folder: shutil.copytree(folder, tmp_path / f"hub-{folder[-1]}"),
    )
    fitter.train()
    assert_resumes(tmp_path / "hub-3")


def test_a_best_model_from_before_the_landing_is_not_loaded(tmp_path):
    options = {
        "eval_strategy": "steps",
        "eval_steps": 3,
        "metric_for_best_model": "loss",
        "greater_is_better": True,
    }
    fitter = holding(tmp_path, steps=8, load_best_model_at_end=True, **options)
    fitter._determine_best_metric = lambda **_: vars(fitter.state).update(best_global_step=3)
    fitter.train()
    assert torchreg.sparsity(fitter.model) == 0.3


def fine_tuned(folder, *callbacks, **options):
    config = peft.LoraConfig(r=2, init_lora_weights="pissa", fan_in_fan_out=True, task_type="CAUSAL_LM")
    ours = Regularize(), Regularize(torchreg.LoRANorm(0.1)), Constrain(torchreg.LoRANorm(), bound=0.01)
    fitter = trainer(folder, *ours, *callbacks, model=peft.get_peft_model(gpt2(), config))
    fitter.train(**options)
    return fitter.model


def killed(folder):
    fine_tuned(folder, At(5, lambda: os.kill(os.getpid(), signal.SIGKILL)))


def test_a_killed_lora_run_resumes_bit_for_bit(tmp_path):
    process = get_context("spawn" if HAS_CUDA else "fork").Process(target=killed, args=[tmp_path / "killed"])
    process.start(), process.join()
    assert process.exitcode == -signal.SIGKILL
    resumed = fine_tuned(tmp_path / "killed", resume_from_checkpoint=True)
    assert_same_weights(resumed, fine_tuned(tmp_path / "unbroken"), 0)
    assert 0 < torchreg.LoRANorm()(resumed) <= 0.01


def test_a_layer_wise_optimizer_is_refused():
    weight = torch.nn.Parameter(torch.ones(1))
    dummy = transformers.trainer_pt_utils.LayerWiseDummyOptimizer({weight: torch.optim.SGD([weight])})
    with pytest.raises(ValueError, match=r"LayerWiseDummyOptimizer.*inside backward"):
        torchreg.attach(torchreg.L2(), weight, dummy)
