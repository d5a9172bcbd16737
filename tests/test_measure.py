import json

import pytest
import torch
from torch import nn

import torchreg
from tests.support import sigma, written_out


def test_sparsity_counts_exact_zeros_of_weights_frozen_or_not(device):
    layer = nn.Linear(2, 2).to(device).requires_grad_(False)
    layer.weight.copy_(torch.tensor([[0.0, -0.0], [1e-30, 0.0]]))
    assert torchreg.sparsity(layer) == 0.75
    assert torchreg.sparsity(nn.ReLU()) == 0


def test_summary_gives_plain_records_and_leaves_the_model_alone(device):
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Dropout(), nn.Flatten(), nn.Linear(27, 2))
    model.to(device)[2].eval()
    seed = torch.get_rng_state()
    table = torchreg.summary(model, (2, 5, 5))
    conv, dense = json.loads(json.dumps(table.records))
    assert conv["sigma"] == pytest.approx(sigma(written_out(model[0], (2, 5, 5), model[0].weight)), rel=1e-4)
    assert (dense["name"], dense["size"], dense["sparsity"]) == ("4.weight", 54, 0)
    assert dense["l1"] == pytest.approx(model[4].weight.abs().sum().item())
    assert dense["l2"] == pytest.approx(model[4].weight.norm().item())
    assert "3x2x3x3" in str(table)
    assert [layer.training for layer in model] == [True, True, False, True, True]
    assert model[1].num_batches_tracked == 0
    assert torch.equal(seed, torch.get_rng_state())
