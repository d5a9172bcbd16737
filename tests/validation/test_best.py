"""`keep_best` on its own: what it reports is what the user holds."""

import contextlib
import copy
from itertools import pairwise

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import prune
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.testing import assert_close

import torchreg
from tests.auto import ridge
from tests.support import saved_and_loaded
from tests.validation.classes import TRAIN, VAL, Shadow, accuracy, data, fit, kept, loss, network, whole


def start(model=None, validation=VAL, loss=loss, **options):
    optimizer = optim.Adam((model := model or network()).parameters(), 0.02)
    return model, optimizer, torchreg.keep_best(model, optimizer, [validation], loss, **options)


def test_it_changes_no_step_beside_a_penalty_and_leaves_no_hook():
    ends = []
    for keeps in (False, True):
        model, optimizer, best = start()
        keeps or best.remove()
        with torchreg.attach(torchreg.L1(1e-3), model, optimizer), best:
            fit(model, optimizer, 60)
        ends.append([model.state_dict(), torch.rand(())])
    assert_close(*ends, atol=0, rtol=0)
    assert not optimizer._optimizer_step_pre_hooks
    assert best._hook._weights not in best._hook._weights._listening and len(_global_optimizer_pre_hooks) <= 1


def test_a_score_chooses():
    def score(model):
        seen.append(accuracy(model))
        return seen[-1]

    seen = []
    model, optimizer, best = start(score=score)
    fit(model, optimizer, 150)
    last = accuracy(model)
    best.load_best()
    assert accuracy(model) == max(seen[1:]) > last
    assert "by score" in best.report() and f"score {accuracy(model):.4g}, against {last:.4g}" in best.report()
    assert kept(best)["loss"] == pytest.approx(whole(model))


def test_a_score_that_the_factor_would_harm_keeps_it_out():
    def confidence(model):
        return model(VAL[0]).softmax(1).amax(1).mean()

    model, optimizer, best = start(score=confidence)
    fit(model, optimizer, 150)
    last = confidence(model)
    best.load_best()
    assert confidence(model) >= last and "factor" not in kept(best)


@pytest.mark.parametrize("score", [3, lambda model: "high", lambda model: model(VAL[0])])
def test_a_score_that_is_no_number_is_refused_at_once(score):
    with pytest.raises(TypeError, match="score"):
        start(score=score)
    with pytest.raises(ValueError, match="keep_best=True"):
        torchreg.regularize(model := network(), optim.SGD(model.parameters()), [VAL], loss, score=accuracy)


@pytest.mark.parametrize("options", [{}, {"score": accuracy}])
@pytest.mark.parametrize("stop", [3, 37, 90])
def test_a_classifier_resumes_bit_for_bit(stop, options):
    unbroken, first, second = (start(**options) for _ in range(3))
    fit(*unbroken[:2], 100)
    fit(*first[:2], stop)
    for source, target in zip(first, second, strict=True):
        target.load_state_dict(saved_and_loaded(source.state_dict()))
    fit(*second[:2], range(stop, 100))
    unbroken[2].load_best(), second[2].load_best()
    assert_close(unbroken[0].state_dict(), second[0].state_dict(), atol=0, rtol=0)
    assert unbroken[2].report() == second[2].report()


def test_a_score_from_other_data_is_never_compared():
    first, other = start(), (VAL[0], (VAL[1] + 1) % 4)
    fit(*first[:2], 40)
    model, optimizer, best = start(validation=other)
    best.load_state_dict(first[2].state_dict())
    fit(model, optimizer, 60, examples=(TRAIN[0], (TRAIN[1] + 1) % 4))
    best.load_best()
    assert kept(best)["step"] > 40 and kept(best)["loss"] == pytest.approx(whole(model, other))


class Stateful(nn.Module):
    """A buffer that grows at step 70, and state that is no tensor."""

    def __init__(self):
        super().__init__()
        self.net, self.seen, self.steps = ridge.network()[::4], nn.Buffer(torch.zeros(3)), 0

    def forward(self, x):
        self.steps += self.training
        if self.training and self.steps == 70:
            self.seen = torch.ones(5)
        return self.net(x) + self.seen.mean() + self.steps / 200

    def get_extra_state(self):
        return {"steps": self.steps}

    def set_extra_state(self, state):
        self.steps = state["steps"]


def test_a_buffer_that_grows_and_extra_state_are_kept():
    model, optimizer, best = start(Stateful(), ridge.VAL, ridge.loss)
    ridge.fit(model, optimizer, 120)
    best.load_state_dict(saved_and_loaded(best.state_dict()))
    best.load_best()
    assert model.steps == kept(best)["step"] < 70 and len(model.seen) == 3
    assert kept(best)["loss"] == pytest.approx(whole(model, ridge.VAL, ridge.loss))


def test_a_layer_that_a_second_optimizer_thaws_is_kept():
    (model := ridge.network()[::4])[0].requires_grad_(False)
    before, optimizer = model[0].weight.clone(), optim.Adam(model[1].parameters(), 0.02)
    best = torchreg.keep_best(model, optimizer, [ridge.VAL], ridge.loss)
    ridge.fit(model, optimizer, 50)
    earlier = kept(best)
    ridge.fit(model, optim.SGD(model[0].requires_grad_().parameters(), 3.0), 3)
    ridge.fit(model, optimizer, 30)
    best.load_best()
    assert kept(best)["step"] == earlier["step"] and model[0].weight.equal(before)
    assert whole(model, ridge.VAL, ridge.loss) == pytest.approx(earlier["loss"])


def test_weights_that_cannot_be_kept_are_not_dropped_in_silence():
    (model := network())[0].requires_grad_(False)
    _, optimizer, best = start(model)
    fit(model, optimizer, 20)
    model[0].weight.add_(1)
    best.load_best()
    assert "could not be kept, since '0.weight' changed" in best.report()
    assert kept(best)["loss"] == pytest.approx(whole(model))


def test_a_head_outside_of_the_model_is_kept_too():
    both = nn.Sequential(network(16), nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 4)))
    optimizer = optim.Adam(both.parameters(), 0.02)
    best = torchreg.keep_best(
        both[0], optimizer, [VAL], lambda body, batch: loss(both[1], (body(batch[0]), batch[1]))
    )
    fit(both, optimizer, 150)
    best.load_best()
    assert kept(best)["step"] < 100 and kept(best)["loss"] == pytest.approx(whole(both))


def test_a_large_model_is_checked_on_all_rows_and_rarely():
    model = nn.Sequential(*network()).append(nn.Identity())
    model.ballast = nn.Parameter(torch.zeros(1_000_000), requires_grad=False)
    rows, seen = data(1000, 4), []
    optimizer = optim.Adam(model.parameters(), 0.001)
    best = torchreg.keep_best(
        model, optimizer, ridge.batches(rows, 32), lambda m, b: seen.append(len(b[0])) or loss(m, b)
    )
    fit(model, optimizer, 600)
    best.load_best()
    assert kept(best)["loss"] == pytest.approx(whole(model, rows), rel=1e-5) and sum(seen) < 12_000
    assert "keep_best" in copy.deepcopy(best).report()


def test_weights_whose_score_has_gone_stale_do_not_keep_their_lead():
    """The loss gets a term that grows, as under annealing, and early weights led only by its absence."""
    model, extra = network(), {"weight": 0.0}
    optimizer = torch.optim.Adam(model.parameters(), 0.02)

    def annealed(model, batch):
        return loss(model, batch) + extra["weight"] * (5 + loss(model, TRAIN))

    best = torchreg.keep_best(model, optimizer, [VAL], annealed)
    fit(model, optimizer, 10)
    extra["weight"] = 1.0
    fit(model, optimizer, range(10, 40))
    last = whole(model, loss=annealed)
    with pytest.warns(UserWarning, match=r"scored [01]\.\d+ then, and score [67]\.\d+ now"):
        best.load_best()
    assert kept(best)["step"] == 40 and kept(best)["loss"] == pytest.approx(whole(model, loss=annealed))
    assert kept(best)["loss"] <= last and "the model's state_dict" in best.report()


def test_a_layer_that_the_loss_swaps_out_gets_no_factor():
    model = network()
    optimizer, shadow = torch.optim.Adam(model.parameters(), 0.02), Shadow(model)
    optimizer.register_step_post_hook(lambda *_: shadow.update(model))

    def averaged(model, batch):
        with shadow.swapped_into(model):
            return loss(model, batch)

    best = torchreg.keep_best(model, optimizer, [VAL], averaged)
    fit(model, optimizer, 90)
    with pytest.warns(UserWarning, match="such as a running average"):
        best.load_best()
    assert "factor" not in kept(best) and kept(best)["loss"] == pytest.approx(averaged(model, VAL).item())


MASK = torch.rand(32, 12, generator=torch.Generator().manual_seed(0)) > 0.7
EDITS = {
    "mask": lambda model: model[0].weight.data.mul_(MASK),
    "sign": lambda model: model[0].weight.data.clamp_(min=0),
    "bound": lambda model: [p.data.clamp_(-0.3, 0.3) for p in model.parameters()],
    "sphere": lambda model: model[0].weight.data.div_(model[0].weight.data.norm(dim=1, keepdim=True)),
}


def fit_and_edit(model, optimizer, edit, steps):
    for step in steps:
        fit(model, optimizer, [step])
        edit(model)


def assert_obeys(edit, model):
    before = copy.deepcopy(model.state_dict())
    edit(model)
    assert_close(model.state_dict(), before)


@pytest.mark.parametrize("steps", [4, 5, 150])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_the_kept_weights_obey_a_limit_that_the_loop_applies_by_hand(edit, steps):
    optimizer = torch.optim.Adam((model := network()).parameters(), 0.02)
    best = torchreg.keep_best(model, optimizer, [VAL], loss)
    fit_and_edit(model, optimizer, edit, range(steps))
    last = whole(model)
    best.load_best()
    assert_obeys(edit, model)
    assert kept(best)["loss"] == pytest.approx(whole(model)) and whole(model) <= last - 0.02 * (steps > 100)
    assert "writes to the weights between steps" in best.report()


def test_a_factor_over_1_goes_once_the_loop_limits_the_weights():
    optimizer = torch.optim.Adam((model := network()).parameters(), 0.002)
    best = torchreg.keep_best(model, optimizer, [VAL], loss)
    fit(model, optimizer, 60)
    assert kept(best)["factor"] > 1
    fit_and_edit(model, optimizer, lambda model: model[2].weight.data.clamp_(-0.01, 0.01), range(60, 80))
    best.load_best()
    assert "factor" not in kept(best) and kept(best)["loss"] == pytest.approx(whole(model))


@pytest.mark.parametrize("stop", [4, 5, 8, 12, 27])
def test_a_loop_with_a_mask_resumes_bit_for_bit(stop):
    ends = []
    for stops in ([stop + 3], [stop, stop + 3]):
        optimizer, state = torch.optim.Adam((model := network()).parameters(), 0.02), None
        for start, end in pairwise([0, *stops]):
            with torchreg.keep_best(model, optimizer, [VAL], loss) as best:
                if state is not None:
                    best.load_state_dict(state)
                fit_and_edit(model, optimizer, EDITS["mask"], range(start, end))
                state = saved_and_loaded(best.state_dict())
        best.load_best()
        ends.append([model.state_dict(), state["best"]["average"], state["best"]["last"]])
    assert_close(*ends, atol=0, rtol=0)


@pytest.mark.parametrize("edit", [lambda p: p.mul_(0.999), lambda p: p.add_(0.05).sub_(0.05)])
def test_a_decay_by_hand_or_a_perturbation_that_is_undone_is_no_limit(edit):
    optimizer = torch.optim.Adam((model := network()).parameters(), 0.02)
    best = torchreg.keep_best(model, optimizer, [VAL], loss)
    fit_and_edit(model, optimizer, lambda model: [edit(p.data) for p in model.parameters()], range(60))
    assert "between steps" not in best.report()


@pytest.mark.parametrize("step", [26, 27, 28, 29, 30])
def test_one_edit_alone_is_no_limit_and_loses_nothing(step):
    optimizer = torch.optim.Adam((model := network()).parameters(), 0.02)
    best = torchreg.keep_best(model, optimizer, [VAL], loss)
    fit(model, optimizer, step)
    before = kept(best)["loss"]
    model[2].reset_parameters()
    fit(model, optimizer, 5)
    best.load_best()
    assert whole(model) <= before + 1e-6 and "between steps" not in best.report()


def test_the_masks_of_pruning_in_rounds_are_neither_averaged_nor_rolled_back():
    optimizer = torch.optim.Adam((model := network()).parameters(), 0.02)
    best = torchreg.keep_best(model, optimizer, [VAL], loss)
    for _ in range(3):
        prune.l1_unstructured(model[0], "weight", 0.3)
        fit(model, optimizer, 40)
    mask = model[0].weight_mask.clone()
    best.load_best()
    assert model[0].weight_mask.equal(mask) and kept(best)["loss"] == pytest.approx(loss(model, VAL).item())


def test_a_forward_pass_that_renorms_its_weight_trains_as_without_checks():
    def renorm(layer, args):
        layer.weight.data = 0.99 * layer.weight.data

    ends = []
    for is_kept in (False, True):
        optimizer = torch.optim.Adam((model := network()).parameters(), 0.02)
        model[0].register_forward_pre_hook(renorm)
        with torchreg.keep_best(model, optimizer, [VAL], loss) if is_kept else contextlib.nullcontext():
            fit(model, optimizer, 12)
        ends.append(model.state_dict())
    assert_close(*ends, atol=0, rtol=0)


def test_a_lazy_layer_is_refused_before_a_check_draws_its_weights():
    model = torch.nn.LazyLinear(4)
    with pytest.raises(ValueError, match="keep_best found a lazy layer"):
        torchreg.keep_best(model, torch.optim.SGD(model.parameters()), [VAL], loss)
