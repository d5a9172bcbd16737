"""What a hook shows the built-in controllers."""

from collections.abc import Iterator

from torch import Tensor
from torch.distributed import ProcessGroup

from .._model.wrappers import Resolved
from .modes import Decoupled, Mode
from .zeros import Zeros


class Inside:
    """A `schedules.Training`. It follows the mode, whose plan may be replaced."""

    def __init__(self, model: Resolved, mode: Mode) -> None:
        self.model, self.optimizer, self._mode = model, mode.optimizer, mode
        self.is_decoupled = isinstance(mode, Decoupled)
        self.goal: float | None = None
        self.zeros: Zeros | None = None

    @property
    def replicas(self) -> ProcessGroup | None:
        return self._mode.replicas.group

    def aim_at(self, fraction: float, hold: bool) -> None:
        joint = [part.term.joint_prox for part in self._mode.plan.parts if part.term.joint_prox]
        tallies = [prox.groups().tally for prox in joint]
        if tallies and fraction > (most := sum(t.most for t in tallies) / sum(t.total for t in tallies)):
            raise ValueError(
                f"TargetSparsity asks for {fraction:.1%}, but at most {most:.1%} can go: each layer keeps a "
                "channel, and some channels cannot be removed. Ask for less."
            )
        self._mode.keeps_scale, self.goal = True, fraction if hold else None

    def is_holding(self) -> bool:
        return self.zeros is not None

    def term_names(self) -> list[str]:
        return [part.name for part in self._mode.plan.parts]

    def penalised(self) -> list[Tensor]:
        plan = self._mode.plan
        reads_all = not all(part.term.is_by_site for part in plan.parts)
        selected = {id(p) for part in plan.parts for slot in part.slots for p in slot.parameters.values()}
        return [p for p in plan.parameters if p.requires_grad and (reads_all or id(p) in selected)]

    def omega_gradients(self, term: int) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        part = self._mode.plan.parts[term]
        return self._mode.plan.unit_gradients(part, part.gauge)
