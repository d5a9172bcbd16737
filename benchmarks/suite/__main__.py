"""Runs the suite and prints its table. The same command continues from the finished runs."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from .methods import Trial
from .report import report
from .tasks import QUICK, TASKS

_SETS = {"all": list(TASKS), "quick": list(QUICK)}
_SEEDS = [20, 21, 22]  # the rule was developed on lower ones


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suite", description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=[*_SETS, *TASKS], default=["all"])
    parser.add_argument("--seeds", nargs="+", type=int, default=_SEEDS)
    parser.add_argument("--out", type=Path, default=Path("runs/suite"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    names = dict.fromkeys(name for choice in options.tasks for name in _SETS.get(choice, [choice]))
    trials = [Trial(name, seed, options.out, options.device) for name in names for seed in options.seeds]
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        outcomes = iter(pool.map(Trial.outcome, trials))
        print(report({name: [next(outcomes) for _ in options.seeds] for name in names}))


if __name__ == "__main__":
    main()
