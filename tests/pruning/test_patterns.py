"""N:M sparsity, groups of columns, users' own groups, and landing by a given step."""

from itertools import combinations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim
from torch.testing import assert_close

import torchreg
from tests.support import assert_same_weights, matrices, mlp, saved_and_loaded, train
from torchreg import ChannelLasso, GroupLasso, NMSparsity, attach
from torchreg.schedules import TargetSparsity


@given(seed=st.integers(0, 999))
def test_the_nm_prox_is_the_best_of_all_choices_of_entries(seed):
    torch.manual_seed(seed)
    weight, steps = torch.randn(1, 4).double(), torch.rand(1, 4).double() + 0.01

    def objective(x):
        return NMSparsity().value(x) + ((x - weight).square() / (2 * steps)).sum()

    shrunk = weight.sign() * (weight.abs() - steps).relu()
    rivals = [
        shrunk.where(torch.isin(torch.arange(4), torch.tensor(pair)), weight)
        for pair in combinations(range(4), 2)
    ]
    assert objective(NMSparsity().prox(weight, steps)) <= min(map(objective, rivals)) + 1e-12


@pytest.mark.parametrize(("lr", "steps"), [(1e9, None), (1e-5, 20)])
def test_nm_lands_on_two_of_every_four_and_stays(lr, steps):
    optimizer = optim.SGD((model := mlp(8, 16, 3)).parameters(), lr)
    attach(
        NMSparsity(), model, optimizer, mode="proximal", schedule=TargetSparsity(0.5, hold=True, steps=steps)
    )
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 1e-5
    train(model, optimizer, 25, shape=(8,))
    assert all(((weight != 0).view(-1, 4).sum(1) == 2).all() for weight in matrices(model))


def test_nm_names_what_cannot_work():
    with pytest.raises(ValueError, match=r"'0\.weight' has 6 inputs"):
        NMSparsity()(mlp())
    optimizer = optim.SGD((model := mlp(8, 4)).parameters())
    with pytest.raises(ValueError, match=r"at most 50\.0%"):
        attach(NMSparsity(), model, optimizer, mode="proximal", schedule=TargetSparsity(0.6, hold=True))


def test_listed_columns_are_one_group():
    weight, penalty = torch.randn(3, 5).double(), GroupLasso(by="input", groups=[[4, 1]])
    assert_close(
        penalty(weight), 6**0.5 * weight[:, [1, 4]].norm() + 3**0.5 * weight[:, [0, 2, 3]].norm(dim=0).sum()
    )
    assert_close(
        penalty.prox(weight, 0.1)[:, 1], weight[:, 1] * (1 - 0.1 * 6**0.5 / weight[:, [1, 4]].norm())
    )
    for groups, message in (([[0, 1], [1]], "twice"), ([[0, 9]], "only 5 inputs")):
        with pytest.raises(ValueError, match=message):
            GroupLasso(by="input", groups=groups)(weight)


@pytest.mark.parametrize("steps", [None, 150])
def test_a_category_is_chosen_whole(steps):
    x = torch.cat([torch.eye(3)[torch.randint(3, (300, 2))].flatten(1), torch.randn(300, 2)], 1)
    model = mlp(8, 8, 1, dtype=torch.float32)
    optimizer, target = optim.Adam(model.parameters(), 0.02), TargetSparsity(0.5, hold=True, steps=steps)
    penalty = GroupLasso(by="input", groups=[[0, 1, 2], [3, 4, 5]], include="0.*")
    handle = attach(penalty, model, optimizer, mode="proximal", schedule=target)
    while handle.strength:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), 2 * x[:, 3:4] + x[:, 7:]).backward()
        optimizer.step()
    assert torchreg.active(model[0]).tolist() == [3, 4, 5, 7]


class Blocks(torchreg.WeightPenalty):
    def value(self, weight):
        return weight.view(-1, 3).norm(dim=1).sum()

    def prox(self, weight, step):
        return (
            weight.view(-1, 3) * (1 - step / weight.view(-1, 3).norm(dim=1, keepdim=True)).relu()
        ).view_as(weight)


def test_a_user_s_own_groups_land_whole():
    optimizer = optim.SGD((layer := nn.Linear(6, 10)).parameters(), 1e9)
    attach(Blocks(), layer, optimizer, mode="proximal", schedule=TargetSparsity(0.37, hold=True))
    optimizer.step()
    assert sorted((layer.weight.view(-1, 3) == 0).sum(1).tolist()) == [0] * 13 + [3] * 7


def test_steps_lands_at_a_fine_tuning_rate_and_resumes():
    def start():
        torch.manual_seed(0)
        optimizer = optim.Adam((model := mlp(6, 20, 20, 3)).parameters(), 2e-5)
        target = TargetSparsity(0.5, hold=True, steps=30)
        return (
            model,
            optimizer,
            attach(ChannelLasso(input_shape=(6,)), model, optimizer, mode="proximal", schedule=target),
        )

    unbroken, second = start(), start()
    train(*unbroken[:2], 16)
    for source, target in zip(unbroken, second, strict=True):
        target.load_state_dict(saved_and_loaded(source.state_dict()))
    for model, optimizer, handle in (unbroken, second):
        train(model, optimizer, range(16, 30))
        assert (handle.strength, handle.metrics()["sparsity"]) == (0, 0.5) and "has landed" in handle.report()
    assert_same_weights(unbroken[0], second[0], 0)


def test_without_steps_a_low_rate_and_a_missed_landing_are_loud():
    optimizer = optim.Adam((model := mlp()).parameters(), 2e-5)
    with pytest.warns(UserWarning, match="Pass steps="):
        handle = attach(
            torchreg.L1(), model, optimizer, mode="proximal", schedule=TargetSparsity(0.5, hold=True)
        )
    train(model, optimizer)
    with pytest.warns(UserWarning, match="has not landed in 5 steps"):
        handle.remove()
