"""Every optimizer of three libraries on ½(w − 2)², in each mode. Run as a module, it prints the counts."""

import inspect
import warnings
from collections import Counter
from functools import partial

import pytorch_optimizer
import timm.optim
import torch

import torchreg

HOOKS = {
    "gradient": partial(torchreg.attach, torchreg.L2(0.25)),
    "decoupled": partial(torchreg.attach, torchreg.L2(0.25), mode="decoupled"),
    "proximal": partial(torchreg.attach, torchreg.L1(1.0), mode="proximal"),
    "constrain": partial(torchreg.constrain, torchreg.L2(), bound=4.0),
}
OPTIMIZERS = {
    **{
        f"torch.{n}": c
        for n, c in vars(torch.optim).items()
        if inspect.isclass(c) and c is not torch.optim.Optimizer
    },
    **{f"timm.{n}": partial(timm.optim.create_optimizer_v2, opt=n) for n in timm.optim.list_optimizers()},
    **{
        f"pytorch_optimizer.{n}": pytorch_optimizer.load_optimizer(n)
        for n in pytorch_optimizer.get_supported_optimizers()
    },
}


def descend(make, hook, steps, term=lambda weight: 0, before_step=lambda weight, optimizer: None):
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.tensor([[1.0, 1.1], [0.9, 1.2]], dtype=torch.float64))
    optimizer = make([weight], lr=0.05)
    getattr(optimizer, "train", lambda: None)()
    hook(weight, optimizer)
    for _ in range(steps):
        optimizer.zero_grad()
        (0.5 * (weight - 2).square().sum() + term(weight)).backward()
        before_step(weight, optimizer)
        optimizer.step()
    return weight.detach()


def _decay(weight, optimizer):
    weight.data *= 1 - 0.5 * optimizer.param_groups[0]["lr"]


def is_right(make, mode):
    """The hook equals the hand-written form, or reaches the known answer as nearly as the optimizer can."""
    plain = partial(descend, make, lambda *_: None)
    if mode == "gradient":
        found = descend(make, HOOKS[mode], 8)
        return torch.allclose(
            found, plain(8, term=lambda w: 0.25 * w.square().sum()), atol=1e-6, equal_nan=True
        )
    if mode == "constrain":
        return descend(make, HOOKS[mode], 14).square().sum() <= 4 + 1e-9
    if mode == "decoupled":
        found = descend(make, HOOKS[mode], 8)
        if torch.allclose(found, plain(8, before_step=_decay), atol=1e-6):
            return True
        # Where lr is not the step, the optimizer's own decay is the reference.
        found = descend(make, HOOKS[mode], 150)
        takes_a_flag = "weight_decouple" in inspect.signature(make).parameters
        own = partial(make, weight_decay=0.5, **({"weight_decouple": True} if takes_a_flag else {}))
        return torch.allclose(found, descend(own, lambda *_: None, 150), atol=0.02)
    found = descend(make, HOOKS[mode], 400)
    return (found - 1).abs().max() <= 0.03 or (plain(400) - 2).abs().max() > 0.03


@torch.compiler.set_stance("force_eager")  # some optimizers compile themselves
def outcome(name, mode):
    make = OPTIMIZERS[name]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            descend(make, lambda *_: None, 2)
        except Exception:
            return "needs another loop or package"
        try:
            descend(make, HOOKS[mode], 2)
        except ValueError as error:
            assert "mode=" in str(error), error
            return "refused"
    if any("torchreg" in str(warning.message) for warning in caught):
        return "warns"
    return "right" if is_right(make, mode) else "silently wrong"


if __name__ == "__main__":
    for mode in HOOKS:
        outcomes = {name: outcome(name, mode) for name in OPTIMIZERS}
        print(
            mode,
            dict(Counter(outcomes.values())),
            [n for n, found in outcomes.items() if found == "silently wrong"],
        )
