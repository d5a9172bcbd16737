"""Time and memory of one call."""

import statistics
import time
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

Action = Callable[[], object]
ROUNDS = 5


def seconds(action: Action, device: torch.device) -> float:
    wait = (lambda: None) if device.type == "cpu" else torch.accelerator.synchronize
    wait()
    start = time.perf_counter()
    action()
    wait()
    return time.perf_counter() - start


def ratios(
    actions: Mapping[str, Action],
    unit: Action,
    reset: Action,
    device: torch.device,
    budget: float,
) -> tuple[dict[str, float], float]:
    """Each action's median cost in units, and the unit's seconds. They take turns, so that drift cancels."""
    for action in [unit, *actions.values()] * 2:
        action()
    units: list[float] = []
    costs: dict[str, list[float]] = {name: [] for name in actions}
    deadline = time.perf_counter() + budget
    while len(units) < ROUNDS * len(actions) or time.perf_counter() < deadline:
        reset()
        for name, action in actions.items():
            unit()  # so that each starts from the same cache
            units.append(seconds(unit, device))
            costs[name].append(seconds(action, device) / units[-1])
    return {name: statistics.median(values) for name, values in costs.items()}, statistics.median(units)


def extra_bytes(action: Action, device: torch.device) -> int:
    """The peak of what PyTorch allocates during the call."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        action()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        action()
    events = recording.profiler.kineto_results.events()  # type: ignore[union-attr]
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    return max(accumulate((change for _, change in changes), initial=0))


class _Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not (func.is_view or func.namespace == "profiler" or "_unsafe_view" in str(func))
        return func(*args, **kwargs or {})


def operations(action: Action, calls: int) -> float:
    """Per call, views aside. On an accelerator, each is a launch."""
    with _Counter() as counter:
        for _ in range(calls):
            action()
    return counter.count / calls
