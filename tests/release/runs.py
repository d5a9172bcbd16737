"""Short runs that a release stored halfway. As a module, it adds the records that its argument lacks.

Each function takes a folder for checkpoints and the record of an earlier run to resume from, if any.
"""

import copy
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch import nn, optim

import torchreg
from tests import lightning_support, transformers_support
from tests.support import data_loss, mlp, train
from torchreg import L1, L2, ChannelLasso, GroupLasso, SpectralNorm, attach, constrain
from torchreg.schedules import Auto, Budget, Cosine, TargetSparsity

RECORDS = sorted(Path(__file__).parent.glob("format-*/trajectories/*.pt"))


def pruned(model, optimizer):
    model[0].weight.data[:, :2] = 0
    model[2].weight.data[1] = 0
    return torchreg.keep_zeros(model, optimizer)


def auto():
    return Auto(range(100, 103), data_loss, every=2)


def hooked(penalty, mode="gradient", schedule=lambda: None):
    return lambda model, optimizer: attach(penalty, model, optimizer, mode=mode, schedule=schedule())


def the_line(model, optimizer):
    return torchreg.regularize(model, optimizer, range(100, 103), data_loss)


def holding(penalty):
    return hooked(penalty, "proximal", partial(TargetSparsity, 0.4, hold=True))


# The hook, and the step at which its state is stored. The run takes twice as many.
HOOKS = {
    "gradient": (hooked(L1(0.01) + SpectralNorm(0.02), schedule=partial(Cosine, 0, 1, steps=15)), 10),
    "decoupled": (hooked(L2(0.1) + GroupLasso(0.01), "decoupled", partial(Budget, 1.0)), 10),
    "proximal": (hooked(L1(0.02) + L2(0.01), "proximal"), 10),
    "every": (hooked(SpectralNorm(0.1, every=4), "decoupled"), 10),
    "constraint": (lambda model, optimizer: constrain(L2(), model, optimizer, bound=0.2, per="unit"), 10),
    "keep-zeros": (pruned, 10),
    "sparsity": (hooked(L1(), "proximal", partial(TargetSparsity, 0.4)), 100),
    "hold-before-landing": (holding(GroupLasso(include="0.*")), 260),
    "hold-after-landing": (holding(L1()), 800),
    "hold-channels": (holding(ChannelLasso(input_shape=(6,))), 800),
    "auto-gradient": (hooked(L2() + L1(), "gradient", auto), 31),
    "auto-decoupled": (hooked(L2(), "decoupled", auto), 31),
    "auto-proximal": (hooked(L1(), "proximal", auto), 31),
    "rounds": (hooked(GroupLasso(include="0.*"), "proximal", partial(TargetSparsity, 0.4, steps=60)), 40),
    "regularize": (the_line, 400),
}


def in_a_loop(name, folder=None, record=None, device="cpu"):
    hook, half = HOOKS[name]
    torch.manual_seed(0)
    model = mlp(6, 5, 3, activation=nn.Tanh).to(device)
    # Not Adam on the long runs, where it would amplify another CPU's rounding.
    optimizer = optim.Adam(model.parameters(), 0.01) if half < 100 else optim.SGD(model.parameters(), 0.1)
    parts = model, optimizer, (handle := hook(model, optimizer))
    steps = [step % 3 for step in range(2 * half)]
    if record is None:
        train(model, optimizer, steps[:half])
    for part, state in zip(parts, record["halfway"], strict=True) if record else ():
        part.load_state_dict(state)
    halfway = copy.deepcopy([part.state_dict() for part in parts])
    train(model, optimizer, steps[half:])
    return {"halfway": halfway, "weights": model.state_dict(), "strength": handle.strength}


def callbacks(package):
    return (
        package.Regularize(L2(0.05) + SpectralNorm(0.02, every=4), mode="decoupled", schedule=Budget(1.0)),
        package.Regularize(L1(0.01), mode="proximal"),
        package.Constrain(L2(), bound=0.5, per="unit"),
    )


def _record(checkpoint, model, ours):
    return {"halfway": checkpoint, "weights": model.state_dict(), "strength": ours[0].handles[0].strength}


def in_lightning(folder, record=None):
    def fitted(steps, **options):
        ours, task = callbacks(torchreg.lightning), lightning_support.Task()
        fitter = lightning_support.trainer(*ours, max_steps=steps, precision="64-true")
        fitter.fit(task, **options)
        return fitter, task, ours

    path = folder / "half.ckpt"
    if record is None:
        fitted(3)[0].save_checkpoint(path)
    else:
        torch.save(record["halfway"], path)
    return _record(torch.load(path, weights_only=True), *fitted(6, ckpt_path=path)[1:])


def in_transformers(folder, record=None):
    """The Trainer's own files are of its version, so a first run writes those and only ours is replaced."""

    def fitted(**options):
        ours = callbacks(torchreg.transformers)
        fitter = transformers_support.trainer(folder, *ours, model=transformers_support.Regression())
        fitter.train(**options)
        return fitter.model, ours

    unbroken, file = fitted(), folder / "checkpoint-3" / "optimizer.pt"
    group = (stepper := torch.load(file))["param_groups"][0]
    ours = {key: group.pop(key) for key in list(group) if "torchreg" in key}
    if record is None:
        return _record(ours, *unbroken)
    if "handles" in record["halfway"]:  # release 0.1 kept them in a file of their own
        torch.save(record["halfway"], file.with_name("torchreg.pt"))
    else:
        group.update(record["halfway"])
    torch.save(stepper, file)
    return _record(record["halfway"], *fitted(resume_from_checkpoint=str(file.parent)))


RUNS = {name: partial(in_a_loop, name) for name in HOOKS}
RUNS |= {"lightning": in_lightning, "transformers": in_transformers}

if __name__ == "__main__":
    (records := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for name, run in RUNS.items():
        if not (file := records / f"{name}.pt").exists():
            with tempfile.TemporaryDirectory() as folder:
                torch.save(run(Path(folder)), file)
