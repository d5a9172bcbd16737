"""A penalty as a hook sees it: terms, their slots and their strengths."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from torch import nn

from .._core.linalg.effort import Effort
from .._core.model.selection import Catalogue
from .._core.model.slots import Slot
from .._core.model.wrappers import Resolved
from .._core.terms.memory import Estimation, Kept
from .._core.terms.term import Term
from .base import Penalty, Use


class Part(NamedTuple):
    """One summand of a penalty."""

    kind: str  # its class's name
    name: str  # the same, numbered from the second of a kind on
    slots: list[Slot]
    term: Term
    measuring: Term  # the same term, in a form that leaves the estimates as they are


class Lowering:
    """Lowers one penalty for one hook. The hook's estimates live here, apart from those of other calls."""

    def __init__(self, penalty: Penalty, model: Resolved, compile: bool = False) -> None:
        self._penalty, self._model, self._compile = penalty, model, compile
        self._kept: dict[Penalty, Kept] = defaultdict(dict)

    def summands(self) -> list[Penalty]:
        """Changes when the parts do."""
        return [penalty for _, penalty in self._penalty._summands()]

    def strengths(self) -> list[float]:
        return [factor * penalty.strength for factor, penalty in self._penalty._summands()]

    def check(self) -> None:
        self._penalty._check(self._model)

    def parts(self) -> list[Part]:
        catalogue, parts = Catalogue(self._model), []
        tracking = Use(self._model, partial(self._estimation, Effort.TRACK), self._compile)
        measuring = Use(self._model, partial(self._estimation, Effort.PEEK))
        seen: Counter[str] = Counter()
        for penalty in self.summands():
            kind = type(penalty).__name__
            seen[kind] += 1
            name = f"{kind}-{seen[kind]}" if seen[kind] > 1 else kind
            slots = penalty._slots(self._model, catalogue)
            parts.append(Part(kind, name, slots, penalty._term(tracking), penalty._term(measuring)))
        return parts

    def _estimation(self, effort: Effort, penalty: Penalty) -> Estimation:
        return Estimation(self._kept[penalty], effort)

    def _by_name(self) -> dict[str, Penalty]:
        return {name: part for name, part in self._penalty.named_modules() if isinstance(part, Penalty)}

    def state_dict(self) -> dict[str, Kept]:
        return {name: _snapshot(self._kept[penalty]) for name, penalty in self._by_name().items()}

    def load_state_dict(self, state: Mapping[str, Kept]) -> None:
        self._kept.update(
            {penalty: _snapshot(state.get(name, {})) for name, penalty in self._by_name().items()}
        )


def _snapshot(kept: Kept) -> Kept:
    return {name: {key: tensor.clone() for key, tensor in state.items()} for name, state in kept.items()}


def term_of(penalty: Penalty) -> Term:
    """To read what it offers, whatever the model."""
    return penalty._term(Use([]))


def check_penalty(penalty: object) -> None:
    if not isinstance(penalty, Penalty):
        hint = (
            " A penalty that needs data can only be a term of the loss."
            if isinstance(penalty, nn.Module)
            else ""
        )
        raise TypeError(
            "The first argument must be a Penalty such as torchreg.L2(1e-4), not a "
            f"{type(penalty).__name__}.{hint}"
        )
