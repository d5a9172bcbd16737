"""`regularize`: the line with no choices."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .._core.checks import State, StoredState, check_module, check_state
from .._core.evaluation import Loss
from .._core.handle import Handle
from .._core.model.wrappers import reshard, unwrap
from .._core.optimizers.families import takes_decoupled_decay
from .._core.optimizers.wrappers import unwrap_optimizer
from .._core.stored import FORMAT
from ..hooks.regularizer import Regularizer
from ..penalties.reference import L2SP
from ..validation.best import BestWeights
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
    score: Callable[[Any], Any] | None = None,
) -> Handle:
    """Chooses penalties and a mode for this model, and steers their λ by the validation data.

    A classifier that is trained from scratch gets a light spectral term at once. All else waits until the
    model overfits, and `handle.report()` says what happened. A later release may choose other terms, but a
    stored run goes on with its own. The validation data now steers training, so report results on a test set.

    Args:
        model: With its pretrained weights or adapters in place, if it has any.
        optimizer: Any optimizer. Its own `weight_decay` stays, and only what is still missing is added.
        validation: A DataLoader or a list of batches.
        loss: `loss(model, batch)` gives a batch's mean loss, on the scale of the training loss.
        keep_best: Also attaches `torchreg.keep_best`, for `handle.load_best()`.
        score: As in `keep_best`.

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
    check_module("regularize", model)
    if validation is None or loss is None:
        raise ValueError("regularize needs validation batches, and a function loss(model, batch).")
    if score is not None and not keep_best:
        raise ValueError("score chooses the best weights. Pass keep_best=True with it.")
    reshard(unwrap(model))
    held_out = Validation(model, validation, loss, "regularize", score)
    handle = Chosen(model, optimizer, Auto(held_out, loss, EVERY), TrainerHints())
    return handle._also_keep(lambda: BestWeights(optimizer, held_out)) if keep_best else handle


class Chosen(Handle):
    """Its state names the terms, and loading one replaces those that were chosen."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, auto: Auto, hints: TrainerHints) -> None:
        assert isinstance(auto.validation, Validation)
        self._model, self._optimizer, self._auto, self._validation = model, optimizer, auto, auto.validation
        core = unwrap_optimizer(optimizer).core
        choice = choose(trained_slots(unwrap(model), core, hints), core, auto.validation, hints)
        hook, self._choice = self._attached(choice)
        super().__init__(hook)

    def _attached(self, choice: Choice) -> tuple[Regularizer, Choice]:
        """With the choice as it is stored, which shares L2SP's copy of the weights."""
        penalty = choice.penalty()
        auto = self._auto._with_early("SpectralNorm" if "SpectralNorm" in choice.terms else None)
        hook = Regularizer(penalty, self._model, self._optimizer, choice.mode, auto)
        hook.mode.spares_untrained = True
        hook.mode.period = EVERY if takes_decoupled_decay(hook.optimizer) else 1
        copies = [term._reference for term in penalty.modules() if isinstance(term, L2SP)]
        return hook, choice._replace(reference=copies[0] if copies else {})

    def state_dict(self) -> State:
        return super().state_dict() | {"choice": self._choice._asdict()}

    def load_state_dict(self, state: StoredState) -> None:
        check_state("handle from regularize", state, FORMAT, ("choice",))
        before, (hook, choice) = self._hook, self._attached(Choice(**state["choice"]))
        self._hook, hook.paused = hook, before.paused
        try:
            super().load_state_dict(state)
        except BaseException:
            self._hook, before = before, hook
            raise
        finally:
            before.remove()
        self._choice = choice
        self._validation.watch_training()
