"""The comparison's first screen in TensorBoard: each arm's mean over the seeds, with a run for each split."""

import json
import re
from collections import defaultdict
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from ..training.events import tensorboard_command
from .verdict import Record, runs_of


def write_means(results: Record, folder: Path) -> None:
    for arm in results["config"]["arms"]:
        histories = [run["history"] for run in runs_of(results, arm)]
        curves: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        for key in histories[0] if histories else ():
            tag, _, split = key.partition("/")
            if tag == "logged":  # by the user's own module
                tag, split = split, "val" if "val" in split.lower() else "train"
            epochs = min(len(history.get(key, ())) for history in histories)
            curves[split][tag] = np.mean([history.get(key, [])[:epochs] for history in histories], axis=0)
        for split, by_tag in curves.items():
            for stale in (folder / arm / split).glob("events.out.tfevents.*"):
                stale.unlink()
            with SummaryWriter(folder / arm / split, max_queue=1000) as writer:
                for tag, values in by_tag.items():
                    for epoch, value in enumerate(values, 1):
                        writer.add_scalar(tag, value, epoch)


def link(arms: list[str], port: int = 6006) -> str:
    """It pins the loss, and shows only these arms until the filter of runs is cleared."""
    runs = f"^({'|'.join(map(re.escape, arms))}).(train|val|test)$"
    pinned = json.dumps([{"plugin": "scalars", "tag": "loss"}], separators=(",", ":"))
    # Of all runs, two of these six would get the same colour.
    query = {"runFilter": runs, "runColorGroup": f"regex:{runs}", "pinnedCards": pinned, "smoothing": 0}
    return f"http://localhost:{port}/?{urlencode(query)}#timeseries"


def how_to_open(folder: Path, arms: list[str]) -> list[str]:
    return [
        f"Curves and figures are in {folder}. To see {' against '.join(arms)}, run the first line and open "
        "the second:",
        f"  {tensorboard_command(folder)}",
        f"  {link(arms)}",
    ]
