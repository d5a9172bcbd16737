"""The plain objects that a model or a trainer holds, such as a meter or a confusion matrix."""

from collections.abc import Iterable, Iterator, Sized
from types import ModuleType

from torch import nn

from ..libraries import package_of

_DEPTH, _MOST_ITEMS = 3, 64  # a longer container is data
_FRAMEWORKS = ("torch", "torchreg", "lightning", "pytorch_lightning", "transformers", "accelerate", "logging")
_LOCKS = ("_thread", "threading", "multiprocessing")


def helpers_of(owner: object, model: nn.Module) -> list[object]:
    """Not those of the model's layers. They may set themselves up in a first pass, which must last."""
    return list(_helpers_in(vars(owner).values(), set(map(id, model.modules())), _DEPTH))


def _helpers_in(values: Iterable[object], seen: set[int], depth: int) -> Iterator[object]:
    for value in values if depth else ():
        if isinstance(value, dict | list | tuple):
            if len(value) <= _MOST_ITEMS:
                yield from _helpers_in(value.values() if isinstance(value, dict) else value, seen, depth - 1)
        elif id(value) not in seen and _can_be_put_back(value):
            seen.add(id(value))
            yield value
            yield from _helpers_in(vars(value).values(), seen, depth - 1)


def _can_be_put_back(value: object) -> bool:
    """Not so a data set or a stream, nor what shares its state with another thread or a framework."""
    attributes = getattr(value, "__dict__", None)
    if type(attributes) is not dict or isinstance(value, ModuleType | Iterator):
        return False
    if isinstance(value, Sized) and not isinstance(value, nn.Module):
        return False
    if any(package_of(cls) in _FRAMEWORKS for cls in type(value).__mro__ if cls is not nn.Module):
        return False
    return not any(package_of(type(part)) in _LOCKS for part in attributes.values())
