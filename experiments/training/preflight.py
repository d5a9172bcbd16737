"""Everything that can be refused is refused here, before a file is written or a step is trained."""

from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from ..config import Parser, read_default_arms
from ..data.problem import BaseProblem
from ..data.splits import Problem
from ..errors import UserError
from .arms import Arm
from .events import QUIET
from .measures import monitored, names_for
from .models import check_size, has_own_steps
from .run import ready_model, try_arm

_OURS = {"logger", "callbacks", "use_distributed_sampler", "fast_dev_run", "barebones", "overfit_batches"}
_POSITIVE = {"accumulate_grad_batches", "limit_train_batches", "max_steps"}
_POSITIVE |= {"check_val_every_n_epoch", "val_check_interval"}
_REFUSALS = (MisconfigurationException, ValueError, ImportError, RuntimeError, TypeError, KeyError)


def trainer_options(problem: BaseProblem) -> dict[str, Any]:
    given = problem.settings.trainer
    for key in _OURS & given.keys():
        raise UserError(f"compare sets the Trainer's {key} itself. Leave out trainer.{key}.")
    for key in _POSITIVE & given.keys():
        if isinstance(given[key], int | float) and given[key] <= 0 and (key, given[key]) != ("max_steps", -1):
            raise UserError(f"trainer.{key} is {given[key]}. Give a positive number.")
    parser = Parser(exit_on_error=False)
    parser.add_class_arguments(Trainer)
    try:
        built = parser.instantiate(parser.parse_object(given))
        options = {key: built[key] for key in given}
        trainer = Trainer(logger=False, **QUIET | options)
    except _REFUSALS as error:
        raise UserError(f"In the trainer options: {error}") from None
    strategy = trainer.strategy
    launches_scripts = isinstance(strategy, DDPStrategy) and strategy._start_method == "popen"
    if not (isinstance(strategy, SingleDeviceStrategy) or launches_scripts):
        raise UserError("compare runs on one device, or on several with --trainer.strategy=ddp.")
    if isinstance(problem, Problem) and min(problem.batch_size, problem.train_size) < trainer.world_size:
        raise UserError(f"A batch cannot be shared among {trainer.world_size} devices. Raise --batch-size.")
    return options


def checked_model(problem: BaseProblem) -> torch.nn.Module:
    if isinstance(problem, Problem):
        check_size(problem)
    model, name, monitor = ready_model(problem, 0).eval(), problem.settings.model, problem.settings.monitor
    if not isinstance(problem, Problem) or has_own_steps(model):
        return model
    inputs, targets = problem.example
    known = ["loss", *names_for(problem.task)]
    if monitor and monitored(monitor) not in known:
        choices = ", ".join(f"val_{name}" for name in known)
        raise UserError(f"This {problem.task} has no metric {monitor!r}. Use one of: {choices}.")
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


def checked_arms(
    problem: BaseProblem, options: dict[str, Any], own_steps: bool
) -> tuple[list[Arm], list[str]]:
    """The arms that can run, and a note for each default one that does not suit this model."""
    arms, notes, settings = [], [], problem.settings
    if len({str(name).casefold() for name in settings.arms}) < len(settings.arms):
        raise UserError("Two arm names differ only in case, so they could share a folder. Rename one.")
    if own_steps:
        try_arm(problem, Arm("none", {}), options)
    input_shape, defaults = problem.input_shape or (1,), read_default_arms()
    for name, spec in settings.arms.items():
        arm = Arm.parse(name, spec, input_shape)
        arm = arm.with_auto(input_shape, spec == defaults.get(name)) if settings.auto else arm
        try:
            if arm.spec.get("dropout") and settings.model not in ("mlp", "cnn"):
                raise UserError("dropout is for the models mlp and cnn. Put it into your own model.")
            if arm.spec.get("label_smoothing") and (own_steps or problem.task != "classification"):
                raise UserError("label_smoothing is for the built-in cross-entropy. Put it into your loss.")
            if arm.spec:
                try_arm(problem, arm, options)
        except (ValueError, TypeError) as error:
            reason = str(error)
            if arm.reads_the_graph and problem.input_shape is None:
                reason = "It needs a model of one float tensor. Give it an input_shape if this is one."
            is_optional = arm.reads_the_graph or arm.chooses or own_steps
            if not (is_optional and settings.arms == defaults and not settings.only):
                raise UserError(f"In the arm {name!r}: {reason}") from None
            notes.append(f"The {name} arm is left out. {reason.split('. ')[0].rstrip('.')}.")
        else:
            arms.append(arm)
    return arms, notes
