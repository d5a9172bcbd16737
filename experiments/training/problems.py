"""Which training a comparison uses, and on what data."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lightning import seed_everything
from lightning.pytorch.utilities.model_helpers import is_overridden

from ..config import COLUMN_FLAGS, Settings
from ..data import is_own, load_source
from ..data.loaders import Loaders
from ..data.own import as_source, own_data
from ..data.problem import BaseProblem
from ..data.splits import Problem
from ..errors import UserError
from ..importing import build
from .models import has_own_steps, own_factory

_OFFERED = {"input_shape", "num_outputs", "num_classes"}
# A module's own loaders take none of these, so the digits' presets give way.
_UNSET: dict[str, Any] = {"train_size": None, "val_size": None, "batch_size": None, "label_noise": 0.0}
_EPOCHS = 50


def make_problem(settings: Settings, keys: set[str], model: Any = None, data: Any = None) -> BaseProblem:
    """`keys` are the settings that the user gave. `model` and `data` are objects from Python."""
    factory = own_factory(settings.model, model)
    if factory is None:
        return Problem(load_source(settings, None if data is None else own_data(settings, data)), settings)
    if "data" not in keys or settings.data == settings.model:
        sample = _sample(settings, factory, {})
        if has_own_steps(sample) and is_overridden("train_dataloader", sample):
            unset: Any = {k: value for k, value in (_UNSET | {"epochs": _EPOCHS}).items() if k not in keys}
            settings, data = replace(settings, data=settings.model, **unset), sample
    if data is None and not is_own(settings):
        return Problem(load_source(settings), settings, factory)
    own, offered = own_data(settings, data), {}
    if _OFFERED & inspect.signature(factory).parameters.keys():
        with suppress(UserError):  # only (inputs, targets) batches tell these
            offered = Problem(as_source(own, is_hashed=False), settings).offered
    if not has_own_steps(_sample(settings, factory, offered) or factory):
        return Problem(load_source(settings, own), settings, factory)
    for key in filter(vars(settings).get, (*_UNSET, "image_size", "task", *COLUMN_FLAGS)):
        raise UserError(f"{settings.model} trains on your own loaders, so {key} has no effect. Leave it out.")
    return Loaders(own, settings, factory, offered)


def _sample(settings: Settings, factory: Callable[..., Any], offered: dict[str, Any]) -> Any:
    """The model, or None if it cannot be built yet. Building it for a run reports why."""
    seed_everything(0, verbose=False)
    with suppress(UserError):
        return build(settings.model, factory, settings.model_args, offered)
    return None
