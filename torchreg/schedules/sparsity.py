"""Reaching a share of exact zeros."""

import math
import warnings
from functools import partial

from torch import Tensor

from .._core.checks import State, StoredState, check_count, check_number
from .._core.optimizers.dispatch import Scaling
from .._core.stored import Unpickled
from .._core.tensors import outside_autograd
from ..hooks.controller import ByController, Context
from ..hooks.run import Run
from ..hooks.strength import StrengthPolicy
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
        self.hold, self.steps = (
            hold or steps is not None,
            None if steps is None else check_count("steps", steps),
        )
        self.fraction = check_number("fraction", fraction, positive=True, at_most=1.0)
        if self.fraction == 1:
            raise ValueError("fraction is 1, which would zero every weight. Pass a share such as 0.9.")

    def start(self, context: Context) -> float:
        if not context.makes_zeros:
            raise ValueError(
                "TargetSparsity counts exact zeros, which this hook never produces. "
                'Use mode="proximal" with a penalty such as L1 or GroupLasso.'
            )
        if context._run is not None:
            self._check_reach(context._run)
            context._run.mode.keeps_scale = True
            if self.hold and self.steps is None:
                context._run.mode.around_prox = partial(landing, context._run, self.fraction)
        elif self.hold:
            raise TypeError("Pass TargetSparsity(hold=True) itself as the schedule of torchreg.attach.")
        return super().start(context) * self._FIRST_STRENGTH / context.strength

    def _check_reach(self, run: Run) -> None:
        with outside_autograd():
            tallies = [groups.tally for groups in run.mode.groups()]
        most = sum(tally.most for tally in tallies) / (sum(tally.total for tally in tallies) or 1)
        if tallies and self.fraction > most + 1e-9:
            raise ValueError(
                f"TargetSparsity asks for {self.fraction:.1%}, but at most {most:.1%} can go: each layer "
                "keeps a channel or its n of m weights, and some channels cannot be removed. Ask for less."
            )

    def _rise(self, context: Context) -> float:
        """Weights answer λ late, so a fast rise would zero what has not been learnt yet."""
        if context._run is not None and context._run.masks is not None:
            return 0.0
        is_idle = self._log_factor < math.log(self._FIRST_FELT / self._FIRST_STRENGTH)
        self._log_factor = min(
            self._log_factor + (self._INTEGRAL_GAIN if is_idle else self._SLOW_GAIN), self._HIGHEST
        )
        return math.exp(self._log_factor) * self._FIRST_STRENGTH / context.strength

    def update(self, context: Context) -> float:
        if self.steps is not None:
            raise TypeError("Pass TargetSparsity(steps=...) itself as the schedule of torchreg.attach.")
        if self.hold:
            return self._rise(context)
        density = max(1 - context.sparsity(), (1 - self.fraction) / 10)
        return self._steer(math.log(density / (1 - self.fraction))) * self._FIRST_STRENGTH / context.strength

    def _is_on_target(self, run: Run) -> bool:
        return run.mode.plan.sparsity() >= self.fraction - 0.005

    def _policy(self) -> StrengthPolicy:
        if self.steps is not None:
            return _InRounds(self)
        return _Holding(self) if self.hold else super()._policy()

    def __repr__(self) -> str:
        steps = f", steps={self.steps}" if self.steps else ""
        return f"TargetSparsity({self.fraction:g}{', hold=True' * self.hold}{steps})"


class _Holding(ByController):
    """A term that makes no zeros has no part in the landing, and keeps its own strength."""

    _controller: TargetSparsity

    def bind(self, run: Run) -> None:
        super().bind(run)
        target = self._controller
        rate = max(float(group.get("initial_lr", group["lr"])) for group in run.hook.optimizer.param_groups)
        if target.steps is None and 0 < rate < _SLOW_RATE:
            warnings.warn(
                f"At a learning rate of {rate:g}, {target!r} may need many thousands of steps to land. Pass "
                "steps=, the step by which it must have landed.",
                stacklevel=2,
            )

    def _zero_making_factor(self) -> float:
        return self.factor()

    def strengths(self) -> list[float]:
        pairs = zip(self.run.given, self.run.mode.makes_zeros, strict=True)
        return [
            strength * (self._zero_making_factor() if makes_zeros else 1) for strength, makes_zeros in pairs
        ]

    def is_on_target(self) -> bool:
        return not self.factor()

    def report(self) -> list[str]:
        state = "has not landed" if self.factor() else "has landed, and its zeros are held"
        return [f"{self._controller!r} {state}."]

    def finish(self) -> None:
        if self.factor() and self.run.hook.step:
            warnings.warn(
                f"{self._controller!r} has not landed in {self.run.hook.step} steps. Train for longer, or "
                "pass steps= with a step that the run reaches.",
                stacklevel=2,
            )


class _InRounds(_Holding):
    """The factor only tells that the target has not landed yet."""

    _needs: Tensor | None = None  # by group, a fading sum of the squared slopes
    _has_slopes = True

    def _zero_making_factor(self) -> float:
        return 0.0

    def before_step(self, scaling: Scaling) -> None:
        if not (self._factor and self._has_slopes):
            return
        with outside_autograd():
            slopes = [groups.slopes for groups in self.run.mode.groups()]
            self._has_slopes = all(slopes)  # single weights go by their size
            if self._has_slopes:
                measured = [measure() for measure in slopes if measure]
                squares = (joined(measured) / scaling.gradient_scale).square().nan_to_num(0.0, 0.0)
                self._needs = squares if self._needs is None else self._needs.to(squares) + squares

    def after_step(self, scaling: Scaling) -> None:
        steps, fraction = self._controller.steps, self._controller.fraction
        assert steps is not None
        before, now = (
            min(step * _ROUNDS // steps, _ROUNDS) for step in (self.run.hook.step - 1, self.run.hook.step)
        )
        if not (self._factor and scaling.taken and now > _WARM_UP and (now > before or now == _ROUNDS)):
            return
        with outside_autograd():
            families = self.run.mode.groups()
            magnitudes = joined([groups.magnitudes for groups in families])
            scores = (
                magnitudes
                if self._needs is None or not self._needs.any()
                else self._needs.to(magnitudes.device)
            )
            left = (_ROUNDS - now) / (_ROUNDS - _WARM_UP)
            hold(self.run, families, magnitudes == 0, scores, fraction * (1 - left**2))
        self._needs = None if self._needs is None else self._needs / 2
        self._factor *= now < _ROUNDS

    def handle_state(self) -> State:
        return super().handle_state() | {"needs": self._needs}

    def load_handle_state(self, state: StoredState) -> None:
        super().load_handle_state(state)
        self._needs = state.get("needs")
