"""`regularize`: the line with no choices."""

import copy
from collections.abc import Iterable

from torch import nn
from torch.optim import Optimizer

from .._core.checks import StoredState, check_state
from .._core.evaluation import Loss
from .._core.handle import Handle
from .._core.model.wrappers import reshard, unwrap
from .._core.optimizers.families import takes_decoupled_decay
from .._core.optimizers.wrappers import unwrap_optimizer
from .._core.stored import FORMAT
from ..hooks.regularizer import Regularizer
from ..penalties.reference import L2SP
from ..validation.scheduled import Validation
from .controller import Auto
from .default_penalties import Choice, TrainerHints, choose, trained_slots

EVERY = 4


def regularize(
    model: nn.Module,
    optimizer: Optimizer,
    validation: Iterable[object],
    loss: Loss,
    *,
    keep_best: bool = False,
) -> Handle:
    """Chooses penalties and a mode for this model, and steers their λ by the validation data.

    Nothing is penalised until the model overfits, and `handle.report()` says what happened. A later release
    may choose other terms, but a stored run goes on with its own. The validation data now steers training, so
    report results on a test set.

    Args:
        model: With its pretrained weights or adapters in place, if it has any.
        optimizer: Any optimizer. Its own `weight_decay` stays, and only what is still missing is added.
        validation: A DataLoader or a list of batches. A bounded part of it is read once.
        loss: `loss(model, batch)` gives a batch's mean loss, on the scale of the training loss.
        keep_best: Keeps the best of the weights and of their running average, for `handle.load_best()`. It
            changes no step, and holds two copies of the trained weights, one of them on the CPU.

    Raises:
        TypeError: The model is no nn.Module.
        ValueError: As in `Auto`, or the optimizer trains none of the model's weights.
            With `keep_best`: the model is sharded, or the optimizer is schedule-free.

    >>> import torch
    >>> model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 1))
    >>> def loss(model, batch):
    ...     return nn.functional.mse_loss(model(batch[0]), batch[1])
    >>> validation = [(torch.randn(64, 6), torch.randn(64, 1))]
    >>> regularize(model, torch.optim.Adam(model.parameters()), validation, loss)
    Handle(L2 + FeatureLasso (gradient) with Auto, step=0, strength=0)
    """
    return chosen_for(model, optimizer, Auto(validation, loss, EVERY), TrainerHints(), keep_best)


def chosen_for(
    model: nn.Module, optimizer: Optimizer, auto: Auto, hints: TrainerHints, keep_best: bool
) -> Handle:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"regularize looks at the layers, so pass the nn.Module, not a {type(model).__name__}."
        )
    if auto.validation is None or auto.loss is None:
        raise ValueError("regularize needs validation batches, and a function loss(model, batch).")
    core = unwrap_optimizer(optimizer).core
    reshard(unwrap(model))
    slots = trained_slots(unwrap(model), core, hints)
    validation = Validation(model, auto.validation, auto.loss)
    choice = choose(slots, core, validation, hints)
    return _Chosen(model, optimizer, Auto(validation, auto.loss, auto.every), keep_best, choice)


class _Chosen(Handle):
    """Its state names the terms, and loading one replaces those that were chosen."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, auto: Auto, keep_best: bool, choice: Choice
    ) -> None:
        self._parts = model, optimizer, auto, keep_best
        super().__init__(self._attached(choice))

    def _attached(self, choice: Choice) -> Regularizer:
        model, optimizer, unstarted, keep_best = self._parts
        penalty, auto = choice.penalty(), copy.copy(unstarted)
        hook = Regularizer(penalty, model, optimizer, choice.mode, auto)
        hook.mode.spares_untrained = True
        hook.mode.period = EVERY if takes_decoupled_decay(hook.optimizer) else 1
        copies = [term._reference for term in penalty.modules() if isinstance(term, L2SP)]
        hook.extra_state["choice"] = choice._replace(reference=copies[0] if copies else {})._asdict()
        if keep_best:
            hook.keep_best(lambda: auto.held_out)
        return hook

    def load_state_dict(self, state: StoredState) -> None:
        check_state("handle from regularize", state, FORMAT, ("choice",))
        hook = self._attached(Choice(**state["choice"]))
        try:
            hook.load_state_dict(state)
        except BaseException:
            hook.remove()
            raise
        hook.paused = self.paused
        self._hook.remove()
        self._hook = hook
