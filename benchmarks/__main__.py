"""Prints what each penalty costs, in passes over the weights, as Markdown tables."""

import argparse
import os

import torch

from .accelerator import LARGE, large_table
from .cases import CASES, Bench, Case
from .certified import cost_table
from .fine_tune import fine_tune_table
from .models import MODELS
from .outputs import outputs_table
from .scaling import reading_table, sum_table
from .steps import SETUPS, step_table
from .timing import extra_bytes, ratios
from .whole_run import large_run_table, memory_table, mlp_run_table

_OTHERS = {
    "regularize": mlp_run_table,
    "large_runs": large_run_table,
    "fine_tune": fine_tune_table,
    "memory": memory_table,
    "sum": sum_table,
    "tables": reading_table,
    "outputs": outputs_table,
    "certified": cost_table,
}


def weights_table(name: str, cases: list[Case], device: torch.device, budget: float) -> None:
    bench = Bench(MODELS[name]().to(device))
    sizes = [weight.numel() for weight in bench.weights]
    print(
        f"\n{name}: {sum(sizes):,} weights in {len(sizes)} tensors, the largest of "
        f"{4 * max(sizes) / 1e6:.2f} MB\n"
    )
    print("| Case | torchreg | By hand | Keras | Extra MB | By hand MB | One pass, ms |")
    print("|---" * 7 + "|")
    for case in cases:
        torch.compiler.reset()
        ways = {"ours": case.ours(bench), "by hand": case.by_hand(bench), "keras": case.keras(bench)}
        actions = {way: action for way, action in ways.items() if action}
        costs, unit = ratios(actions, bench.one_pass, bench.reset, device, budget)
        times = [f"{costs[way]:.2f}" if way in costs else "–" for way in ways]
        memory = [f"{extra_bytes(actions[way], device) / 1e6:.1f}" for way in ("ours", "by hand")]
        print(
            "|",
            " | ".join([case.name, *times, *memory, f"{1e3 * unit:.3g}"]),
            "|",
            flush=True,
        )


def main() -> None:
    usual = [*MODELS, *SETUPS, *_OTHERS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--models", nargs="+", choices=[*usual, *LARGE], help="by default, the large ones only on a GPU"
    )
    parser.add_argument(
        "--cases", nargs="+", default=[""], help="only cases whose name contains one of these"
    )
    parser.add_argument("--seconds", type=float, default=3, help="the least time to spend on each case")
    options = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler announces each start and stop
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    where = (
        torch.cuda.get_device_name(options.device)
        if options.device.type == "cuda"
        else f"{options.threads} threads"
    )
    print(
        f"torch {torch.__version__}, {where}. Costs are medians, in passes of _foreach_add_ over the weights."
    )
    cases = [case for case in CASES if any(part in case.name for part in options.cases)]
    for name in options.models or [*usual, *(() if options.device.type == "cpu" else LARGE)]:
        if name in LARGE:
            large_table(name, LARGE[name], options.device)
        elif name in _OTHERS:
            _OTHERS[name](options.device)
        elif name in SETUPS:
            step_table(name, options.device, options.seconds)
        else:
            weights_table(name, cases, options.device, options.seconds)


if __name__ == "__main__":
    main()
