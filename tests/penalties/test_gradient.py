import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support import mlp
from torchreg import GradientPenalty


@pytest.mark.parametrize("target", [None, 1.0])
def test_equals_the_explicit_jacobian(target, device):
    model = mlp(device=device)
    x = torch.randn(5, 6).to(model[0].weight)
    norms = torch.vmap(torch.func.jacrev(model))(x).flatten(1).norm(dim=1)
    values = GradientPenalty(0.5, target=target)(model, x), 0.5 * (norms - (target or 0)).square().mean()
    assert_close(*values)
    assert_close(*(torch.autograd.grad(value, model[0].weight) for value in values))
    with torch.inference_mode():
        assert_close(GradientPenalty(0.5, target=target)(model, x.clone()), values[1])


def test_leaves_statistics_modes_and_the_random_stream_alone():
    model = nn.Sequential(
        nn.ReLU(inplace=True), nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1)
    )
    x = torch.randn(5, 3)
    before, seed = x.clone(), torch.get_rng_state()
    GradientPenalty()(model, x).backward()
    assert torch.equal(seed, torch.get_rng_state())
    assert torch.equal(x, before)
    assert model[2].training
    assert model[2].num_batches_tracked == 0


def test_a_flat_model_has_a_finite_gradient():
    model = nn.Linear(3, 1)
    nn.init.zeros_(model.weight)
    GradientPenalty(target=1.0)(model, torch.ones(2, 3)).backward()
    assert not model.weight.grad.any()


def test_attention_has_a_second_derivative(device):
    model = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).to(device)
    GradientPenalty()(model, torch.randn(2, 3, 4, device=device)).backward()
    assert model.self_attn.in_proj_weight.grad.any()


def test_refusals():
    with pytest.raises(ValueError, match="float tensor"):
        GradientPenalty()(nn.Embedding(3, 2), torch.tensor([1]))
    with pytest.raises(ValueError, match="mixes the batch"):
        GradientPenalty()(nn.BatchNorm1d(2, track_running_stats=False), torch.ones(3, 2))
