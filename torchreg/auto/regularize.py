"""`regularize`: the line with no choices."""

import copy
from collections.abc import Iterable

from torch import nn
from torch.optim import Optimizer

from .._core.checks import StoredState, check_state
from .._core.evaluation import Batches, Loss, ValidationLoss
from .._core.model.wrappers import as_it_runs, reshard, unwrap
from .._core.optimizers.wrappers import unwrap_optimizer
from .._core.stored import FORMAT
from ..hooks.handle import Handle
from ..hooks.regularizer import Regularizer
from ..penalties.reference import L2SP
from .controller import Auto
from .default_penalties import Choice, TrainerHints, choose, trained_slots

EVERY = 4


def regularize(model: nn.Module, optimizer: Optimizer, validation: Iterable[object], loss: Loss) -> Handle:
    """Chooses penalties and a mode for this model, and steers their λ by the validation data.

    Nothing is penalised until the model overfits, and `handle.report()` says what happened. A later release
    may choose other terms, but a stored run goes on with its own. The validation data now steers training, so
    report results on a test set.

    Args:
        model: With its pretrained weights or adapters in place, if it has any.
        optimizer: Any optimizer. Its own `weight_decay` stays, and only what is still missing is added.
        validation: Batches that can be read again, such as a DataLoader.
        loss: `loss(model, batch)` gives a batch's mean loss, on the scale of the training loss.

    Raises:
        TypeError: The model is no nn.Module.
        ValueError: As in `Auto`, or the optimizer trains none of the model's weights.

    >>> import torch
    >>> model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 1))
    >>> def loss(model, batch):
    ...     return nn.functional.mse_loss(model(batch[0]), batch[1])
    >>> validation = [(torch.randn(64, 6), torch.randn(64, 1))]
    >>> regularize(model, torch.optim.Adam(model.parameters()), validation, loss)
    Handle(L2 + FeatureLasso (decoupled) with Auto, step=0, strength=0)
    """
    return chosen_for(model, optimizer, Auto(validation, loss, EVERY), TrainerHints())


def chosen_for(model: nn.Module, optimizer: Optimizer, auto: Auto, hints: TrainerHints) -> Handle:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"regularize looks at the layers, so pass the nn.Module, not a {type(model).__name__}."
        )
    if auto.validation is None or auto.loss is None:
        raise ValueError("regularize needs validation batches, and a function loss(model, batch).")
    core = unwrap_optimizer(optimizer).core
    reshard(unwrap(model))
    slots, trial = trained_slots(unwrap(model), core, hints), ValidationLoss(as_it_runs(model), auto.loss)
    weights = [p for slot in slots for p in slot.parameters.values() if p.requires_grad]
    trial.with_gradient(Batches(auto.validation).peek(weights[0].device), weights, 1.0)
    return _Chosen(model, optimizer, auto, choose(slots, core, trial.called or (), hints))


class _Chosen(Handle):
    """Its state names the terms, and loading one replaces those that were chosen."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, auto: Auto, choice: Choice) -> None:
        self._parts = model, optimizer, auto
        super().__init__(self._attached(choice))

    def _attached(self, choice: Choice) -> Regularizer:
        model, optimizer, auto = self._parts
        hook = Regularizer(penalty := choice.penalty(), model, optimizer, choice.mode, copy.copy(auto))
        copies = [term._reference for term in penalty.modules() if isinstance(term, L2SP)]
        hook.extra_state["choice"] = choice._replace(reference=copies[0] if copies else {})._asdict()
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
