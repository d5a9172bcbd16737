"""Reaching a share of exact zeros."""

import math
import warnings
from functools import partial

from torch import Tensor

from .._core.checks import State, StoredState, check_count, check_number
from .._core.optimizers.dispatch import Scaling
from .._core.stored import Unpickled
from .._core.tensors import outside_autograd
from ..hooks.controller import Context, Reach
from ..hooks.modes import Mode
from .feedback import Feedback
from .landing import hold, joined, landing

_SLOW_RATE = 3e-4  # below it, an adaptive optimizer's proximal step needs thousands of steps
_ROUNDS, _WARM_UP = 20, 5  # `steps` is cut into rounds, and the first few remove nothing


class TargetSparsity(Unpickled, Feedback):
    """Steers a proximal penalty until `fraction` of the selected weights are exactly zero.

    λ starts near 0 whatever the penalty's strength, because a strong start can zero the whole network.

    Args:
        fraction: Between 0 and 1. With `ChannelLasso`, it counts channels or MACs, and each layer keeps
            its scale: the proximal step shrinks its channels only against each other.
        hold: Raises λ slowly, lands on the fraction to the nearest group, keeps those zeros, and ends the
            terms that make zeros. That takes about a thousand steps, and longer at a low learning rate.
        steps: Lands by this step at any learning rate, and holds. In place of a rising λ, it removes groups
            in fifteen rounds, those that the loss needs least first.

    Raises:
        ValueError: When attached: the hook makes no exact zeros, or its penalty cannot remove so much.
    """

    _INTEGRAL_GAIN = 0.1
    _PROPORTIONAL_GAIN = 4.0
    _SMOOTHING = 0.3
    _FIRST_STRENGTH = 1e-7
    _FIRST_FELT, _SLOW_GAIN = 1e-4, 0.01

    def __init__(self, fraction: float, *, hold: bool = False, steps: int | None = None) -> None:
        self.hold = hold or steps is not None
        self.steps = None if steps is None else check_count("steps", steps)
        self.fraction = check_number("fraction", fraction, positive=True, at_most=1.0)
        if self.fraction == 1:
            raise ValueError("fraction is 1, which would zero every weight. Pass a share such as 0.9.")

    def start(self, context: Context) -> float:
        if not context.makes_zeros:
            raise ValueError(
                "TargetSparsity counts exact zeros, which this hook never produces. "
                'Use mode="proximal" with a penalty such as L1 or GroupLasso.'
            )
        reach = context._reach
        if self.hold and (reach is None or (self.steps is not None and reach.controller is not self)):
            raise TypeError(f"Pass {self!r} itself as the schedule of torchreg.attach.")
        if reach is not None:
            self._prepare(reach)
        self._needs: Tensor | None = None  # by group, a fading sum of the squared slopes
        self._has_slopes, self._has_landed = True, False
        return super().start(context) * self._FIRST_STRENGTH / context.strength

    def _prepare(self, reach: Reach) -> None:
        self._check_reach(mode := reach.mode)
        mode.keeps_scale = True
        if not self.hold or self.steps is not None:
            return
        mode.around_prox = partial(landing, mode, reach.masks, self.fraction)
        rate = max(float(group.get("initial_lr", group["lr"])) for group in mode.optimizer.param_groups)
        if 0 < rate < _SLOW_RATE:
            warnings.warn(
                f"At a learning rate of {rate:g}, {self!r} may need many thousands of steps to land. Pass "
                "steps=, the step by which it must have landed.",
                stacklevel=2,
            )

    def _check_reach(self, mode: Mode) -> None:
        with outside_autograd():
            tallies = [groups.tally for groups in mode.groups()]
        most = sum(tally.most for tally in tallies) / (sum(tally.total for tally in tallies) or 1)
        if tallies and self.fraction > most + 1e-9:
            raise ValueError(
                f"TargetSparsity asks for {self.fraction:.1%}, but at most {most:.1%} can go: each layer "
                "keeps a channel or its n of m weights, and some channels cannot be removed. Ask for less."
            )

    def update(self, context: Context) -> float:
        if not self.hold:
            density = max(1 - context.sparsity(), (1 - self.fraction) / 10)
            factor = self._steer(math.log(density / (1 - self.fraction)))
            return factor * self._FIRST_STRENGTH / context.strength
        assert context._reach is not None
        if self.steps is None:
            self._has_landed = context._reach.masks.is_holding
            self._rise()
        elif not self._has_landed:
            self._remove_a_round(context._reach, context.step, self.steps)
        factor = 0.0 if self._has_landed else math.exp(self._log_factor)
        return factor * self._FIRST_STRENGTH / context.strength

    def _rise(self) -> None:
        """Weights answer λ late, so a fast rise would zero what has not been learnt yet."""
        is_idle = self._log_factor < math.log(self._FIRST_FELT / self._FIRST_STRENGTH)
        gain = 0.0 if self._has_landed else self._INTEGRAL_GAIN if is_idle else self._SLOW_GAIN
        self._log_factor = min(self._log_factor + gain, self._HIGHEST)

    def _before_step(self, mode: Mode, scaling: Scaling) -> None:
        if self.steps is None or self._has_landed or not self._has_slopes:
            return
        with outside_autograd():
            slopes = [groups.slopes for groups in mode.groups()]
            self._has_slopes = all(slopes)  # single weights go by their size
            if self._has_slopes:
                measured = [measure() for measure in slopes if measure]
                squares = (joined(measured) / scaling.gradient_scale).square().nan_to_num(0.0, 0.0)
                self._needs = squares if self._needs is None else self._needs.to(squares) + squares

    def _remove_a_round(self, reach: Reach, step: int, steps: int) -> None:
        before, now = (min(each * _ROUNDS // steps, _ROUNDS) for each in (step - 1, step))
        if now <= _WARM_UP or before == now < _ROUNDS:
            return
        with outside_autograd():
            families = reach.mode.groups()
            scores = magnitudes = joined([groups.magnitudes for groups in families])
            if self._needs is not None and self._needs.any():
                scores = self._needs.to(magnitudes.device)
            left = (_ROUNDS - now) / (_ROUNDS - _WARM_UP)
            hold(reach.masks, families, magnitudes == 0, scores, self.fraction * (1 - left**2))
        self._needs = None if self._needs is None else self._needs / 2
        self._has_landed = now == _ROUNDS

    def _strengths(self, mode: Mode, factor: float) -> list[float]:
        """A term that makes no zeros has no part in a landing. In rounds, no term makes them."""
        if not self.hold:
            return super()._strengths(mode, factor)
        factor = factor if self.steps is None else 0.0
        pairs = zip(mode.given, mode.makes_zeros, strict=True)
        return [strength * (factor if makes_zeros else 1) for strength, makes_zeros in pairs]

    def _is_on_target(self, mode: Mode, factor: float) -> bool:
        return not factor if self.hold else mode.plan.sparsity() >= self.fraction - 0.005

    def _report(self, factor: float) -> list[str]:
        state = "has not landed" if factor else "has landed, and its zeros are held"
        return [f"{self!r} {state}."] if self.hold else []

    def _finish(self, step: int, factor: float) -> None:
        if self.hold and factor and step:
            warnings.warn(
                f"{self!r} has not landed in {step} steps. Train for longer, or pass steps= with a step "
                "that the run reaches.",
                stacklevel=2,
            )

    def state_dict(self) -> State:
        rounds = {} if self.steps is None else {"needs": self._needs, "has_landed": self._has_landed}
        return super().state_dict() | rounds

    def load_state_dict(self, state: StoredState) -> None:
        super().load_state_dict(state)
        self._needs, self._has_landed = state.get("needs"), state.get("has_landed", False)

    def __repr__(self) -> str:
        steps = f", steps={self.steps}" if self.steps else ""
        return f"TargetSparsity({self.fraction:g}{', hold=True' * self.hold}{steps})"
