"""The spectral norm of each layer."""

from collections.abc import Sequence

from torch import Tensor, nn

from .._core.checks import check_choice, check_count, check_shape
from .._core.linalg.balls import rescaling
from .._core.linalg.effort import Effort
from .._core.model.calls import convolutions_of, trace_calls
from .._core.model.running import runnable
from .._core.model.selection import Catalogue, Patterns
from .._core.model.sites import Site
from .._core.model.stock import refuse_own_forward, refuse_stack
from .._core.model.wrappers import Resolved
from .._core.terms.memory import Estimation, Memory
from .._core.terms.spectral import Calls, Spectra
from .._core.terms.term import Norm, Term
from .base import Use, WeightPenalty


class SpectralNorm(WeightPenalty):
    """λ·Σ σ² over layers, where σ is the most that a layer can stretch its input.

    Args:
        squared: False penalises σ.
        conv: "operator" is a convolution's true norm. "reshape" is its flattened kernel's, as in PyTorch.
        input_shape: One example's shape, to measure each convolution at its real size and with its
            padding. Without it, the input is taken as unbounded.
        iterations: Power iterations per training call. The first call, and any in eval mode or
            without grad, converge.
        every: In a hook, the steps for which one gradient is reused. It costs a copy of the weights.
        stacked: Patterns, as in `include`, for weights that are stacks of matrices over their last two axes,
            such as a mixture's experts. Each matrix counts as a layer.

    Raises:
        ValueError: When called with an `input_shape`: the model does not run on it, or is sharded. Or a
            weight is a stack that `stacked` does not name, or its layer applies it in a way of its own.

    >>> layer = nn.Conv2d(1, 1, 3, padding=1)
    >>> _ = nn.init.ones_(layer.weight)
    >>> for options in ({}, {"input_shape": (1, 8, 8)}, {"conv": "reshape"}):
    ...     print(round(SpectralNorm(squared=False, **options)(layer).item(), 3))
    9.0
    8.291
    3.0
    """

    def __init__(
        self,
        strength: float = 1.0,
        *,
        squared: bool = True,
        conv: str = "operator",
        input_shape: Sequence[int] | None = None,
        iterations: int = 1,
        every: int = 1,
        stacked: Patterns = None,
        include: Patterns = None,
        exclude: Patterns = None,
        biases: bool = False,
        norms: bool = False,
    ) -> None:
        super().__init__(strength, include=include, exclude=exclude, biases=biases, norms=norms)
        self._stack(stacked)
        self.squared = squared
        self.conv = check_choice("conv", conv, ("operator", "reshape"))
        self.input_shape = None if input_shape is None else check_shape(input_shape)
        self.iterations = check_count("iterations", iterations)
        self.every = check_count("every", every)
        self._traces = Memory()
        if conv == "reshape" and input_shape is not None:
            raise ValueError(
                'A flattened kernel has no input size. Leave out input_shape, or use conv="operator".'
            )

    def value(self, weight: Tensor) -> Tensor:
        """A tensor of three to five dimensions is taken as the kernel of a convolution with stride 1."""
        return self._measuring().value([Site("", None, weight)])

    def project(self, weight: Tensor, bound: float) -> Tensor:
        """Rescales the whole tensor, which is cheaper than the nearest point and keeps its directions."""
        return weight * rescaling(self.value(weight), bound, 2 if self.squared else 1)

    def _measuring(self, model: Resolved | None = None) -> Spectra:
        """Converged, and with no memory."""
        calls = {} if model is None else self._calls(model)
        return Spectra(self, lambda: Estimation({}, Effort.FRESH), lambda: calls)

    def _tuned_term(self, plain: Term, use: Use) -> Term:
        def estimation() -> Estimation:
            if use.estimation:
                return use.estimation(self)
            return self._memory.estimation(use.model, self.training)

        spectra = Spectra(self, estimation, lambda: self._calls(use.model))
        return plain._replace(
            value=spectra.value,
            add_gradient=spectra.add_gradient,
            projections={"layer": spectra.project},
            norm=Norm(2 if self.squared else 1),
            layer_norms=spectra.norms,
            precision=5e-3,
            every=self.every,
            compiles=False,
        )

    def _calls(self, model: Resolved) -> Calls:
        if self.input_shape is None:
            return {}
        cache = self._traces.of(model)
        layers = convolutions_of(model) if isinstance(model, nn.Module) else []
        signature = self.input_shape, [(id(m), m.stride, m.padding, m.dilation) for m in layers]
        if cache.get("signature") != signature:
            calls = trace_calls(runnable(model, "SpectralNorm(input_shape=...)"), self.input_shape)
            cache.update(signature=signature, calls=calls)
        return dict(zip(layers, cache["calls"], strict=True))

    def _check(self, model: Resolved) -> None:
        self._calls(model)
        for site in self._sites(model, Catalogue(model)):
            refuse_stack(site, type(self).__name__)
            if self.conv == "operator":
                refuse_own_forward(site)

    def _options(self) -> dict[str, object]:
        defaults = {"squared": True, "conv": "operator", "input_shape": None, "iterations": 1, "every": 1}
        return {name: getattr(self, name) for name in defaults if getattr(self, name) != defaults[name]}
