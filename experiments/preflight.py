"""Everything that can be refused is refused here, before a file is written or a step is trained."""

from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

import torchreg
from torchreg.lightning import Constrain

from .arms import Arm
from .data.splits import Problem
from .errors import UserError
from .events import QUIET
from .settings import Parser, read_default_arms
from .training import make_optimizer, ready_model

_OURS = {"logger", "callbacks", "use_distributed_sampler", "fast_dev_run", "barebones", "overfit_batches"}


def trainer_options(problem: Problem) -> dict[str, Any]:
    given = problem.settings.trainer
    for key in _OURS & given.keys():
        raise UserError(f"compare sets the Trainer's {key} itself. Leave out trainer.{key}.")
    parser = Parser(exit_on_error=False)
    parser.add_class_arguments(Trainer)
    try:
        built = parser.instantiate(parser.parse_object(given))
        options = {key: built[key] for key in given}
        trainer = Trainer(logger=False, **QUIET | options)
    except (UserError, MisconfigurationException, ValueError, ImportError, RuntimeError) as error:
        raise UserError(f"In the trainer options: {error}") from None
    strategy = trainer.strategy
    launches_scripts = isinstance(strategy, DDPStrategy) and strategy._start_method == "popen"
    if not (isinstance(strategy, SingleDeviceStrategy) or launches_scripts):
        raise UserError("compare runs on one device, or on several with --trainer.strategy=ddp.")
    if min(problem.batch_size, problem.train_size) < trainer.world_size:
        raise UserError(f"A batch cannot be shared among {trainer.world_size} devices. Raise --batch-size.")
    return options


def checked_model(problem: Problem) -> torch.nn.Module:
    model, (inputs, targets) = ready_model(problem, 0).eval(), problem.example
    name = problem.settings.model
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError(f"{name} has no parameters to train.")
    try:
        with torch.no_grad():
            outputs = model(inputs)
    except (RuntimeError, AssertionError, ValueError, TypeError, NotImplementedError) as error:
        hint = " For images, try another --image-size." if inputs.ndim == 4 else ""
        raise UserError(
            f"{name} does not run on {inputs.dtype} inputs of shape {problem.input_shape}: {error}{hint}"
        ) from None
    shape = tuple(outputs.shape) if isinstance(outputs, torch.Tensor) else None
    if problem.task == "classification":
        fits = shape is not None and len(shape) == 2 and shape[1] >= problem.outputs
    else:
        fits = shape is not None and outputs.numel() == targets.numel()
    if not fits:
        raise UserError(
            f"For this {problem.task}, {name} must return one tensor with {problem.outputs} outputs per "
            f"example, but a batch of {len(inputs)} gave {shape or type(outputs).__name__}."
        )
    return model


def checked_arms(problem: Problem) -> tuple[list[Arm], list[str]]:
    """The arms that can run, and a note for each default one that does not suit this model."""
    arms, notes = [], []
    written = problem.settings.arms
    optional = written == read_default_arms() and not problem.settings.only
    if len({str(name).casefold() for name in written}) < len(written):
        raise UserError("Two arm names differ only in case, so they could share a folder. Rename one.")
    for name, spec in written.items():
        arm = Arm.parse(name, spec, problem.input_shape)
        try:
            _try_attaching(arm, problem)
        except (ValueError, TypeError) as error:
            if not (optional and arm.reads_the_graph):
                raise UserError(f"In the arm {name!r}: {error}") from None
            notes.append(f"The {name} arm is left out. {str(error).split('. ')[0]}.")
        else:
            arms.append(arm)
    return arms, notes


def _try_attaching(arm: Arm, problem: Problem) -> None:
    model = ready_model(problem, 0)
    callback, optimizer = arm.callback(model), make_optimizer(problem, model)
    if isinstance(callback, Constrain):
        torchreg.constrain(callback.penalty, model, optimizer, bound=callback.bound, per=callback.per)
    elif callback is not None:
        options = {
            "mode": callback.mode,
            "schedule": callback.schedule,
            "precondition": callback.precondition,
        }
        torchreg.attach(callback.penalty, model, optimizer, **options)  # type: ignore[arg-type]
