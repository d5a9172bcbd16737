"""LoRANorm against each layer's effective weight, which is measured by running the layer."""

import copy

import peft
import pytest
import torch
from torch import nn, optim
from transformers.pytorch_utils import Conv1D

import torchreg
from tests.support import saved_and_loaded, written_out
from torchreg import LoRANorm

LAYERS = {
    "dense": (lambda: nn.Linear(6, 8), (6,)),
    "Conv1D": (lambda: Conv1D(8, 6), (6,)),
    "conv1d": (lambda: nn.Conv1d(2, 4, 3), (2, 3)),
    "conv2d": (lambda: nn.Conv2d(2, 4, 3), (2, 3, 3)),
    "conv3d": (lambda: nn.Conv3d(2, 4, 2), (2, 2, 2, 2)),
    "embedding": (lambda: nn.Embedding(7, 4), None),
    "grouped": (lambda: nn.Conv2d(4, 4, 3, groups=2), (4, 3, 3)),
}
pytestmark = pytest.mark.filterwarnings("ignore:::peft", "error:.*LoRANorm")


def adapted(kind="dense", config=peft.LoraConfig, count=1, **options):
    torch.manual_seed(0)
    layers = nn.ModuleDict({f"layer{index}": LAYERS[kind][0]() for index in range(count)})
    rank = {"r": 2} if config is peft.LoraConfig else {"init_r": 3, "target_r": 2, "total_step": 9}
    return peft.get_peft_model(layers, config(lora_alpha=6, target_modules=list(layers), **rank, **options))


def effective(model, kind="dense", index=0):
    layer, shape = model.base_model.model[f"layer{index}"].eval(), LAYERS[kind][1]
    return layer(torch.arange(7)).detach() if shape is None else written_out(layer, shape, torch.ones(()))


def move(model):
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad


CASES = [(kind, {}) for kind in LAYERS]
CASES += [(kind, {"use_dora": True}) for kind in LAYERS if kind != "grouped"]
CASES += [
    ("dense", {"init_lora_weights": start})
    for start in ("gaussian", "pissa", "pissa_niter_2", "olora", "orthogonal", "mica", "nora")
]
CASES += [
    ("dense", {"init_lora_weights": "pissa", "use_dora": True}),
    ("Conv1D", {"init_lora_weights": "pissa"}),
    ("dense", {"use_rslora": True, "lora_bias": True}),
    ("dense", {"config": peft.AdaLoraConfig}),
]


@pytest.mark.parametrize(("kind", "options"), CASES, ids=str)
def test_it_is_how_far_the_layer_has_moved_and_can_be_bounded(kind, options):
    model = adapted(kind, **options)
    start = effective(model, kind)
    assert LoRANorm()(model).item() == pytest.approx(0, abs=1e-9)
    move(model)
    distance = (effective(model, kind) - start).square().sum().item()
    assert LoRANorm(0.5)(model).item() == pytest.approx(0.5 * distance, rel=1e-3)
    torchreg.constrain(LoRANorm(), model, optim.SGD(model.parameters()), bound=distance / 9)
    assert 0.6 <= (effective(model, kind) - start).square().sum() / (distance / 9) <= 1.001


def test_several_merged_and_disabled_adapters():
    start = effective(model := adapted())
    model.add_adapter("other", peft.LoraConfig(r=3, target_modules=["layer0"]))
    model.base_model.set_adapter(["default", "other"])
    move(model)
    distance = pytest.approx((effective(model) - start).square().sum().item(), rel=1e-4)
    assert LoRANorm()(model).item() == distance
    with model.disable_adapter():
        assert LoRANorm()(model) == 0
    model.merge_adapter()
    assert LoRANorm()(model).item() == distance


def test_stacked_experts_and_attention_equal_merging():
    base = nn.ModuleDict({"experts": nn.Module(), "attention": nn.MultiheadAttention(4, 2)})
    base["experts"].up = nn.Parameter(torch.randn(3, 5, 4))
    config = peft.LoraConfig(r=2, target_modules=["attention"], target_parameters=["experts.up"])
    move(model := peft.get_peft_model(copy.deepcopy(base), config))
    found, merged = LoRANorm()(model).item(), model.merge_and_unload().state_dict()
    assert found == pytest.approx(
        sum((merged[k] - w).square().sum().item() for k, w in base.state_dict().items()), rel=1e-4
    )


def test_each_layer_can_have_its_own_bound():
    model = adapted(count=2)
    starts = [effective(model, index=index) for index in range(2)]
    torchreg.constrain(LoRANorm(), model, optimizer := optim.SGD(model.parameters()), bound=0.01, per="layer")
    move(model)
    optimizer.step()
    distances = [(effective(model, index=i) - start).square().sum().item() for i, start in enumerate(starts)]
    assert distances == pytest.approx([0.01, 0.01], rel=1e-3)


def test_a_start_resumes_with_the_handle_and_its_loss_is_refused():
    def attached(model):
        return torchreg.attach(LoRANorm(), model, optim.SGD(model.parameters()))

    handle = attached(first := adapted(init_lora_weights="pissa"))
    move(first)
    second, third = adapted(init_lora_weights="pissa"), adapted(init_lora_weights="pissa")
    second.load_state_dict(first.state_dict()), third.load_state_dict(first.state_dict())
    (resumed := attached(second)).load_state_dict(saved_and_loaded(handle.state_dict()))
    assert resumed.metrics()["LoRANorm/value"] == handle.metrics()["LoRANorm/value"] > 0
    with pytest.raises(ValueError, match="trained already"):
        LoRANorm()(third)
    torchreg.attach(LoRANorm(), third, optimizer := optim.SGD(third.parameters()))
    with pytest.raises(ValueError, match="trained already"):
        optimizer.step()


def test_the_case_of_the_initialisation_does_not_matter():
    assert LoRANorm()(adapted(init_lora_weights="Gaussian")) == 0


def test_what_is_not_known_is_named():
    with pytest.raises(ValueError, match="KasaLinearVariant"):
        LoRANorm()(adapted(kasa_config=peft.tuners.lora.config.KasaConfig()))
    with pytest.raises(ValueError, match="no LoRA adapter"):
        LoRANorm()(nn.Linear(2, 2))


def test_keep_zeros_lets_a_fresh_adapter_learn():
    layer = (model := adapted()).base_model.model["layer0"]
    layer.base_layer.weight.data[:, :2] = 0
    torchreg.keep_zeros(model, optimizer := optim.SGD(model.parameters(), 0.1))
    layer(torch.ones(6)).sum().backward()
    optimizer.step()
    assert layer.lora_B["default"].weight.all()
