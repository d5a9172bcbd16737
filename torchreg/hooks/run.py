"""What a hook shows its steering."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor
from torch.distributed import ProcessGroup

from .._core.optimizers.dispatch import Scaling
from .._core.tensors import outside_autograd
from .._core.terms.term import Groups
from .modes import Decoupled, Mode
from .penalty_hook import PenaltyHook
from .plan import omega
from .zeros import Masks


class HookRun:
    """A `schedules.Run`, which documents the members."""

    def __init__(self, hook: PenaltyHook, mode: Mode) -> None:
        self._hook, self._mode = hook, mode
        self.runner, self.optimizer = hook.runner, hook.optimizer
        self.is_decoupled = isinstance(mode, Decoupled)
        self.around_update: Callable[[], AbstractContextManager[None]] = nullcontext
        self.masks: Masks | None = None

    @property
    def step(self) -> int:
        return self._hook.step

    @property
    def strength(self) -> float:
        return self._hook.penalty.strength

    def makes_zeros(self) -> list[bool]:
        return self._mode.makes_zeros

    @property
    def replicas(self) -> ProcessGroup | None:
        return self._mode.replicas.group

    def given_strengths(self) -> dict[str, float]:
        names = (part.name for part in self._hook.plan.parts)
        return dict(zip(names, self._hook.lowering.strengths(), strict=True))

    def omega(self) -> float:
        hook = self._hook
        with outside_autograd(), hook.unrounded(), self._mode.agreeing():
            omegas = [omega(part).item() for part in hook.plan.parts]
        if hook.lowering.summands() == [hook.penalty]:
            return omegas[0]
        weighted = zip(hook.lowering.strengths(), omegas, strict=True)
        return sum(strength * value for strength, value in weighted) / self.strength

    def sparsity(self) -> float:
        return self._hook.sparsity()

    def penalised(self) -> list[Tensor]:
        plan = self._hook.plan
        reads_all = not all(part.term.is_by_site for part in plan.parts)
        selected = {id(p) for part in plan.parts for slot in part.slots for p in slot.parameters.values()}
        return [p for p in plan.parameters if p.requires_grad and (reads_all or id(p) in selected)]

    def omega_gradients(self, term: int) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        part = self._hook.plan.parts[term]
        return self._hook.plan.unit_gradients(part, part.measuring)

    def aim_at(self, fraction: float) -> None:
        with outside_autograd():
            tallies = [groups.tally for groups in self.groups()]
        most = sum(tally.most for tally in tallies) / (sum(tally.total for tally in tallies) or 1)
        if tallies and fraction > most + 1e-9:
            raise ValueError(
                f"TargetSparsity asks for {fraction:.1%}, but at most {most:.1%} can go: each layer keeps a "
                "channel or its n of m weights, and some channels cannot be removed. Ask for less."
            )
        self._mode.keeps_scale = True

    def groups(self) -> list[Groups]:
        return self._mode.groups()

    def shrunk(self) -> list[Tensor]:
        return [p for p in self._hook.plan.parameters if id(p) in self._mode.shrunk]

    def wrap_proximal_step(self, wrapper: Callable[[], AbstractContextManager[None]]) -> None:
        self.around_update = wrapper

    def start_masks(self, masks: Iterable[tuple[Tensor, Tensor]]) -> None:
        listener = _Following(self._hook)
        listener.add(masks)
        listener.project()
        self.replace_masks(listener)

    @property
    def has_masks(self) -> bool:
        return self.masks is not None

    def loaded_masks(self, stored: Mapping[str, Tensor]) -> Masks:
        listener = _Following(self._hook)
        listener.load_masks(stored)
        return listener

    def replace_masks(self, listener: Masks | None) -> None:
        dispatcher = self._hook.dispatcher
        if self.masks is not None:
            self.masks.remove()
        self.masks = listener
        if listener is not None and self._hook in dispatcher.listeners:
            dispatcher.add(listener, [])


class _Following(Masks):
    """It pauses with the hook that started it."""

    def __init__(self, owner: PenaltyHook) -> None:
        super().__init__(owner.model, owner.optimizer)
        self._owner = owner

    def begin_step(self, scaling: Scaling) -> bool:
        return self._owner.is_acting
