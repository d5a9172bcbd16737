"""Where the callbacks' state lies in a Hugging Face checkpoint. docs/formats.md describes it."""

from pathlib import Path

import torch
from torch.optim import Optimizer

from .._core.checks import State, check_state
from .._core.handle import Handle
from .._core.stored import CALLBACK_FORMAT, CURVES_FORMAT

_FILE = "torchreg.pt"


def with_state(key: str, handle: Handle, optimizer: Optimizer, state: State) -> None:
    """A hook for the optimizer's `state_dict`. PyTorch loads a parameter group with all of its keys."""
    state["param_groups"][0][key] = handle.state_dict()


def states_in(folder: Path | str | None) -> State:
    """By the callbacks' names, those in a file of their own."""
    if not (folder and Path(folder, _FILE).exists()):
        return {}
    state = torch.load(Path(folder, _FILE), map_location="cpu", weights_only=True)
    check_state("callback", state, CALLBACK_FORMAT, ("handles",))
    return state["handles"]


def add_state(folder: Path, name: str, state: State) -> None:
    torch.save({"format": CALLBACK_FORMAT, "handles": states_in(folder) | {name: state}}, folder / _FILE)


def add_point(log_history: list[State], point: State) -> None:
    """The log history is the one part of a checkpoint that every resume reads.

    A point has an entry of its own, since a model card makes a column of each key beside "eval_loss".
    """
    splits = point["scores"].items()
    entry = {f"curves/{split}/{tag}": value for split, own in splits for tag, value in own.items()}
    is_after_another = bool(log_history) and log_history[-1].get("step") == point["step"]
    log_history.insert(len(log_history) - is_after_another, {"step": point["step"]} | entry)


def curves_in(log_history: list[State]) -> State:
    points = []
    for entry in log_history:
        scores: dict[str, dict[str, float]] = {}
        for key in (key for key in entry if key.startswith("curves/")):
            _, split, tag = key.split("/", 2)
            scores.setdefault(split, {})[tag] = entry[key]
        if scores:
            points.append({"step": entry["step"], "scores": scores})
    return {"format": CURVES_FORMAT, "points": points}
