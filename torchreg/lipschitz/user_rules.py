"""Lipschitz constants that users give for their own modules."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

UserRule = Callable[[Any, tuple[int, ...]], float | Tensor]

_USER_RULES: dict[type[nn.Module], UserRule] = {}


def register_lipschitz_rule(module_type: type[nn.Module], rule: UserRule) -> None:
    """Gives `lipschitz_bound` and `Lipschitz` the constant of a module that maps one tensor to one tensor.

    Args:
        module_type: The class. Subclasses that keep `forward` inherit the rule.
        rule: `rule(module, input_shape)` returns an upper bound. If that is a tensor computed from the
            module's parameters, `Lipschitz` trains them too.

    Raises:
        TypeError: `module_type` is no subclass of nn.Module, or `rule` cannot be called.

    >>> from torchreg import lipschitz_bound
    >>> class Snake(nn.Module):
    ...     def forward(self, x):
    ...         return x + x.sin() ** 2
    >>> register_lipschitz_rule(Snake, lambda module, input_shape: 2.0)
    >>> round(lipschitz_bound(nn.Sequential(Snake(), Snake()), (4,)), 4)
    4.0
    """
    if not (isinstance(module_type, type) and issubclass(module_type, nn.Module) and callable(rule)):
        raise TypeError("Pass a subclass of nn.Module and a function of (module, input_shape).")
    _USER_RULES[module_type] = rule


def user_rule(module: nn.Module) -> UserRule | None:
    for cls in type(module).__mro__:
        if cls in _USER_RULES or "forward" in vars(cls):
            return _USER_RULES.get(cls)
    return None
