"""What a careful person would select, and results that are right or refused, never warned of."""

import io
import sys

import peft
import pytest
import torch
import torchvision
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.tuner import Tuner
from torch import nn, optim
from torch.testing import assert_close
from transformers import TrainerCallback

import torchreg
from tests import transformers_support
from tests.lightning_support import Task, trainer
from tests.support import mlp, train
from torchreg import L2, attach
from torchreg.lightning import Regularize
from torchreg.schedules import TargetSparsity

pytestmark = pytest.mark.filterwarnings("error::UserWarning:torchreg")


def names(penalty, model):
    return [weight.name for weight in penalty.select(model)]


def test_what_the_authors_exempt_is_left_out_unless_it_is_named():
    handle = attach(L2(), model := mlp(), optimizer := optim.SGD(model.parameters()))
    state = handle.state_dict()
    handle.remove()
    model[2].weight._no_weight_decay = True
    assert names(L2(), model) == ["0.weight", "4.weight"]
    assert names(L2(include="2.weight"), model) == ["2.weight"]
    attach(L2(), model, optimizer).load_state_dict(state)


@pytest.mark.parametrize("family", ["convnext_tiny", "vit_b_32", "swin_v2_t"])
def test_no_scale_or_token_in_disguise(family):
    with torch.device("meta"):
        model = torchvision.models.get_model(family)
    assert all(weight.tensor.squeeze().ndim > 1 for weight in L2().select(model))
    assert len(L2(norms=True, biases=True).select(model)) == len(list(model.parameters()))


@pytest.mark.parametrize("cautious", [False, True])
def test_decoupled_decay_leaves_a_weight_with_no_gradient(cautious):
    model = nn.ModuleList([mlp(), key_encoder := mlp()])
    before, optimizer = key_encoder[0].weight.clone(), optim.AdamW(model.parameters())
    attach(L2(5.0), model, optimizer, mode="decoupled", cautious=cautious)
    train(model[0], optimizer)
    assert key_encoder[0].weight.equal(before)


def test_fisher_weighs_batches_by_their_examples():
    batches = [torch.ones(9, 1), torch.full((1, 1), 10.0)]
    found = torchreg.fisher(nn.Linear(1, 1), batches, lambda model, x: model(x).mean())
    assert found["weight"].item() == pytest.approx((9 * 1 + 1 * 100) / 10)


def test_a_stack_of_experts_is_right_or_refused():
    (model := nn.Module()).experts = nn.Parameter(torch.randn(3, 4, 5))
    with pytest.raises(ValueError, match="stacked='experts'"):
        torchreg.SpectralNorm()(model)
    expected = torch.linalg.matrix_norm(model.experts, 2).square().sum()
    assert_close(torchreg.SpectralNorm(stacked="experts")(model), expected, rtol=1e-3, atol=0)


def adapted(start):
    return peft.get_peft_model(
        mlp().float(), peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=start)
    )


def test_lora_starts():
    assert torchreg.LoRANorm()(adapted("Gaussian")) == 0
    train(model := adapted("pissa"), optim.SGD(model.parameters(), 0.5))
    with pytest.raises(ValueError, match="has trained already"):
        torchreg.LoRANorm()(model)


def held(kind=Regularize, **options):
    schedule = TargetSparsity(0.5, steps=4, hold=True)
    return kind(torchreg.L1(0.1), mode="proximal", schedule=schedule, **options)


def test_the_best_checkpoint_of_the_trainer_has_the_held_zeros(tmp_path):
    options = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    options |= {"greater_is_better": True, "metric_for_best_model": "loss", "max_steps": 6}
    model = transformers_support.Regression()
    transformers_support.trainer(
        tmp_path, held(torchreg.transformers.Regularize), model=model, **options
    ).train()
    assert torchreg.sparsity(model) == 0.5


def test_a_renamed_callback_is_refused_and_a_new_one_starts(tmp_path):
    (fitter := trainer(held(name="old"))).fit(Task())
    fitter.save_checkpoint(path := tmp_path / "last.ckpt")
    with pytest.raises(ValueError, match="former name"):
        trainer(held(name="new"), max_steps=8).fit(Task(), ckpt_path=path)
    trainer(held(name="old"), added := Regularize(L2(0.1)), max_steps=8).fit(Task(), ckpt_path=path)
    assert added.handles[0].step == 2


def test_what_the_library_prints_is_ascii(monkeypatch):
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    trainer(held()).fit(task := Task())
    task.net[0].weight.data[0] = 0
    torchreg.compact(task.net, (6,))
    print(torchreg.summary(task.net))
    assert b"landed" in out.buffer.getvalue() and b"MACs" in out.buffer.getvalue()


def test_training_again_after_ctrl_c_has_one_hook(tmp_path):
    class Interrupt(TrainerCallback):
        def on_step_end(self, args, state, control, **parts):
            if state.global_step == 3 and not steps.count("interrupted"):
                steps.append("interrupted")
                raise KeyboardInterrupt

    class Counted(torchreg.Penalty):
        def omega(self, model):
            steps.append("penalty")
            return L2()(model)

    steps, callback = [], torchreg.transformers.Regularize(Counted(0.1), verbose=False)
    options = {"max_steps": 5, "logging_strategy": "no", "save_strategy": "no"}
    fitter = transformers_support.trainer(tmp_path, callback, Interrupt(), **options)
    with pytest.raises(KeyboardInterrupt):
        fitter.train()
    fitter.train()
    assert steps[steps.index("interrupted") :].count("penalty") == 5


def test_the_penalty_acts_in_a_search_for_the_learning_rate(tmp_path):
    curves = []
    for callback, task in [
        (Regularize(L2(5.0)), Task()),
        (LambdaCallback(), Task()),
        (LambdaCallback(), Task(5.0)),
    ]:
        task.lr, norms = 0.01, []
        task.net.register_forward_hook(lambda net, *_, norms=norms: norms.append(L2()(net).item()))
        Tuner(trainer(callback, default_root_dir=tmp_path)).lr_find(task, min_lr=1e-3, num_training=6)
        curves.append(norms[:6])
    assert curves[0] == pytest.approx(curves[2]) != curves[1]
