import warnings

import pytest
import torch
import torchvision
from torch import nn
from torch.nn.utils import parametrizations, prune
from torchvision.models import get_model, list_models

import torchreg
from tests.support import assert_values, mlp, parameter
from torchreg import L1, L2


def names(model, **options):
    return [weight.name for weight in L1(**options).select(model)]


@pytest.fixture
def zoo():
    return nn.ModuleDict(
        {
            "embed": nn.Embedding(5, 4),
            "attention": nn.MultiheadAttention(4, 2, add_bias_kv=True),
            "rnn": nn.GRU(4, 4),
            "norm": nn.LayerNorm([4, 4]),
            "slope": nn.PReLU(),
        }
    )


def test_default_is_every_weight_but_no_bias_or_norm(zoo):
    attention = ["attention.in_proj_weight", "attention.out_proj.weight"]
    assert names(zoo) == ["embed.weight", *attention, "rnn.weight_ih_l0", "rnn.weight_hh_l0"]


def test_biases_and_norms_opt_in(zoo):
    assert set(names(zoo, norms=True)) - set(names(zoo)) == {"norm.weight", "norm.bias", "slope.weight"}
    assert "attention.bias_k" in names(zoo, biases=True)
    assert set(names(zoo, biases=True, norms=True)) == dict(zoo.named_parameters()).keys()


def test_globs_and_types(zoo):
    assert names(zoo, include=["rnn.*_hh_*", nn.Embedding]) == ["embed.weight", "rnn.weight_hh_l0"]
    assert names(zoo, exclude=[nn.MultiheadAttention, "rnn.*"]) == ["embed.weight"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include": "rnn"}, r"matches no parameter.*Try '\*rnn\*'"),
        ({"exclude": ["rnn.*", "typo"]}, "'typo' matches no parameter"),
        ({"include": nn.Conv2d}, "Conv2d.*matches no parameter"),
        ({"include": nn.LayerNorm}, "norms=True"),
        ({"include": "rnn.bias*"}, "biases=True"),
        ({"include": []}, "include is empty"),
    ],
)
def test_a_pattern_that_selects_nothing_raises(zoo, options, message):
    with pytest.raises(ValueError, match=message):
        names(zoo, **options)


def test_wrappers_leave_no_prefix():
    model = nn.Sequential(torch.compile(mlp(), backend="eager"))
    assert names(nn.DataParallel(torch.compile(model, backend="eager")), include="0.2.*") == ["0.2.weight"]
    assert names(nn.ModuleDict({"module": nn.Linear(2, 2)})) == ["module.weight"]


def test_tied_weights_count_once_and_answer_to_both_names(device):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).to(device)
    model[1].weight = nn.init.ones_(model[0].weight)
    assert L1(1)(model) == 4
    assert names(model, include="1.*") == ["0.weight"]
    assert names(model, exclude="1.*") == []
    torchreg.attach(L1(1), model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1), mode="proximal")
    optimizer.step()
    assert_values(model[1].weight, 0.9)


def test_frozen_weights_do_not_count():
    model = nn.ParameterList([parameter([[10.0]]).requires_grad_(False), parameter([[2.0]])])
    assert L1(1)(model) == 2
    assert L1(1)(model.requires_grad_(False)) == 0


def test_tensors_are_taken_as_they_are():
    vector = torch.tensor([1.0, -2.0])
    assert L1()(vector) == 3
    assert (L1() + L2())(iter([vector, vector])) == 8
    with pytest.raises(ValueError, match="generator"):
        L1()(iter([]))
    with pytest.raises(TypeError, match="tuple"):
        L1()(mlp().named_parameters())
    with pytest.raises(ValueError, match="need names"):
        L1(include="a")(vector)


def test_lazy_layers_raise_until_they_have_run():
    model = nn.LazyLinear(3)
    with pytest.raises(ValueError, match="forward pass"):
        L2()(model)
    model(torch.ones(1, 2))
    assert names(model) == ["weight"]


def test_replaced_parameters_are_found_by_name():
    with torch.device("meta"):
        model = nn.Linear(2, 2, bias=False)
    penalty = L1()
    assert penalty(model).is_meta
    model.load_state_dict({"weight": torch.ones(2, 2)}, assign=True)
    assert penalty(model) == 4


REWRITES = [
    parametrizations.weight_norm,
    parametrizations.spectral_norm,
    parametrizations.orthogonal,
    nn.utils.weight_norm,
    nn.utils.spectral_norm,
    lambda layer: prune.random_unstructured(layer, "weight", 0.5),
]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("rewrite", REWRITES)
def test_a_computed_weight_is_penalised_as_the_layer_uses_it(rewrite):
    layer = rewrite(nn.Linear(4, 4, bias=False))
    for source in layer.parameters():
        source.data += 0.3
    before = {name: buffer.clone() for name, buffer in layer.named_buffers()}
    value = L1()(layer)
    assert names(layer) == ["weight"]
    assert all(torch.equal(before[name], buffer) for name, buffer in layer.named_buffers())
    assert value.item() == pytest.approx(layer.eval()(torch.eye(4)).abs().sum().item(), rel=1e-5)


def test_a_parameter_that_its_authors_exempt_is_left_out():
    import timm

    vit = timm.models.VisionTransformer(img_size=8, patch_size=8, embed_dim=4, depth=1, num_heads=1)
    (model := nn.ModuleDict({"vit": vit, "scan": nn.Linear(2, 2)}))["scan"].weight._no_weight_decay = True
    exempt = ["vit.cls_token", "vit.pos_embed", "scan.weight"]
    assert not set(exempt) & {*names(model), *names(model, norms=True)}
    assert names(model, include=exempt) == exempt


@pytest.mark.parametrize("shape", [(4, 1, 1), (1, 1, 4), (1, 4), (4, 1)])
def test_a_vector_with_added_axes_is_a_scale(shape):
    (model := nn.Sequential(nn.Linear(4, 1), nn.Conv2d(4, 1, 1))).scale = nn.Parameter(torch.ones(shape))
    assert names(model) == ["0.weight", "1.weight"] and "scale" in names(model, norms=True)


FAMILIES = {
    name.rstrip("0123456789").split("_")[0]: name for name in reversed(list_models(torchvision.models))
}


@pytest.mark.parametrize("name", [name for family, name in FAMILIES.items() if family != "regnet"])
def test_of_a_torchvision_model_it_takes_the_layers_weights(name):
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        model = get_model(name, **{"init_weights": False} if name in ("googlenet", "inception_v3") else {})
    layers = {f"{path}.weight" for path, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)}
    others = {name.rpartition(".")[2] for name in set(names(model)) ^ layers}
    assert others <= {"in_proj_weight", "pos_embedding"}
