"""Which of a model's tensors a penalty applies to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache, lru_cache

from torch import nn

from .exemptions import is_exempt
from .slots import Slot, find_slots, is_normalisation
from .wrappers import Resolved

Pattern = type[nn.Module] | str
Patterns = Pattern | Sequence[Pattern] | None


class Catalogue:
    """One walk over a model, which all the terms of a sum can select from."""

    def __init__(self, model: Resolved) -> None:
        self.is_named = isinstance(model, nn.Module)
        if isinstance(model, nn.Module):
            self.places = find_slots(model)
        else:
            unique = {id(tensor): tensor for tensor in model}.values()
            self.places = [[Slot(str(i), (), "", {"": tensor})] for i, tensor in enumerate(unique)]
        self._named: list[tuple[int, Slot]] = []
        self._glob: Callable[[str], list[int]] | None = None

    def matching(self, option: str, pattern: Pattern) -> list[tuple[int, Slot]]:
        """The slots that match, each with the index of its place. Raises if there are none."""
        if not self.is_named:
            raise ValueError(
                "include, exclude and stacked need names, which bare tensors lack. Pass the model."
            )
        matches = self._by_name(pattern) if isinstance(pattern, str) else self._by_type(pattern)
        if not matches:
            names = [aliases[0].name for aliases in self.places]
            wider = f"*{pattern}*"
            hint = f" Try {wider!r}." if any(fnmatchcase(name, wider) for name in names) else ""
            raise ValueError(
                f"{option}={pattern!r} matches no parameter. Use a module type that the model contains, or a "
                "glob on whole names, which are: "
                f"{', '.join(names[:8])}{', ...' if len(names) > 8 else ''}.{hint}"
            )
        return matches

    def _slots(self) -> list[tuple[int, Slot]]:
        return [(index, slot) for index, aliases in enumerate(self.places) for slot in aliases]

    def _by_type(self, kind: type[nn.Module]) -> list[tuple[int, Slot]]:
        return [(i, slot) for i, slot in self._slots() if any(isinstance(m, kind) for m in slot.owners)]

    def _by_name(self, glob: str) -> list[tuple[int, Slot]]:
        if self._glob is None:
            self._named = self._slots()
            self._glob = _matcher(tuple(tuple(slot.names) for _, slot in self._named))
        return [self._named[position] for position in self._glob(glob)]


@lru_cache(maxsize=16)
def _matcher(names: tuple[tuple[str, ...], ...]) -> Callable[[str], list[int]]:
    """Names rarely change, and matching every layer's glob against all of them is slow."""

    @cache
    def positions(glob: str) -> list[int]:
        return [i for i, own in enumerate(names) if any(fnmatchcase(name, glob) for name in own)]

    return positions


@dataclass(frozen=True)
class Selector:
    include: tuple[Pattern, ...] | None = None
    exclude: tuple[Pattern, ...] = ()
    biases: bool = False
    norms: bool = False
    stacked: tuple[Pattern, ...] = ()

    @classmethod
    def of(
        cls, include: Patterns, exclude: Patterns, biases: bool = False, norms: bool = False
    ) -> "Selector":
        included = None if include is None else as_patterns("include", include)
        return cls(included, () if exclude is None else as_patterns("exclude", exclude), biases, norms)

    def slots(self, catalogue: Catalogue, exemptions: bool = False) -> list[Slot]:
        """The chosen slots, frozen ones too, with tied weights once. `exemptions` are the authors'."""
        excluded = {index for p in self.exclude for index, _ in catalogue.matching("exclude", p)}
        included = self._included(catalogue)
        stacked = {index for p in self.stacked for index, _ in catalogue.matching("stacked", p)}
        firsts = {index: catalogue.places[index][0] for index in included if index not in excluded}
        chosen = [replace(slot, stacked=True) if i in stacked else slot for i, slot in firsts.items()]
        if exemptions and self.include is None and catalogue.is_named:
            chosen = [slot for slot in chosen if not is_exempt(slot)]
        for slot in chosen:
            if any(isinstance(p, nn.UninitializedParameter) for p in slot.parameters.values()):
                raise ValueError(f"{slot.name!r} is lazy and has no values yet. Run one forward pass first.")
        return chosen

    def _included(self, catalogue: Catalogue) -> list[int]:
        if self.include is None:
            return [index for index, (slot, *_) in enumerate(catalogue.places) if self._admits(slot)]
        included: set[int] = set()
        for pattern in self.include:
            matches = catalogue.matching("include", pattern)
            admitted = [index for index, _ in matches if self._admits(catalogue.places[index][0])]
            # A pattern that matches nothing else names such a vector on purpose.
            admitted = admitted or [index for index, slot in matches if _is_bare_vector(slot)]
            if not admitted:
                first = matches[0][1]
                raise ValueError(
                    f"include={pattern!r} matches only {first.kind}, such as {first.name!r}, "
                    f"which are left out by default. Pass {first.kind}=True."
                )
            included.update(admitted)
        return sorted(included)

    def _admits(self, slot: Slot) -> bool:
        kind = slot.kind if len(slot.owners) > 0 else None
        return kind is None or getattr(self, kind)


def _is_bare_vector(slot: Slot) -> bool:
    return slot.is_disguised_vector and slot.kind == "norms" and not is_normalisation(slot.owners[-1])


def as_patterns(option: str, patterns: object) -> tuple[Pattern, ...]:
    items = tuple(patterns) if isinstance(patterns, list | tuple | set | frozenset) else (patterns,)
    for item in items:
        if not (isinstance(item, str) or (isinstance(item, type) and issubclass(item, nn.Module))):
            raise TypeError(
                f"{option} takes globs such as 'encoder.*' or module types such as nn.Conv2d, "
                f"not a {type(item).__name__}."
            )
    if option == "include" and not items:
        raise ValueError("include is empty and would select nothing. Leave it out to select every weight.")
    return items
