"""The winning model's two files, which docs/formats.md describes."""

import copy
import json
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..data.problem import BaseProblem
from ..errors import UserError
from .store import run_folder, write_json, written_whole
from .verdict import Candidate, Record

FORMAT = 1
WEIGHTS, DESCRIPTION = "model.pt", "model.json"
_CANDIDATE = "weights.pt"

Weights = dict[str, Any]


def snapshot(model: nn.Module) -> Weights:
    state = model.state_dict()
    for name, value in state.items():
        is_tensor = isinstance(value, Tensor)
        state[name] = value.detach().to("cpu", copy=True) if is_tensor else copy.deepcopy(value)
    return state


def keep_candidate(folder: Path, weights: Weights) -> None:
    """Each arm's first seed waits on disk until the winner is known."""
    with written_whole(folder / _CANDIDATE) as draft:
        torch.save(weights, draft)


def crown(folder: Path, problem: BaseProblem, ranked: list[Candidate]) -> None:
    """Keeps the weights of the first-ranked arm, and no others."""
    settings = problem.settings
    candidates = {arm: run_folder(folder, arm, settings.seeds[0]) / _CANDIDATE for arm in settings.arms}
    if ranked and (file := candidates[ranked[0].arm.name]).exists():
        write_json(folder / DESCRIPTION, _description(problem, ranked[0]))
        file.replace(folder / WEIGHTS)
    for file in candidates.values():
        file.unlink(missing_ok=True)


def _description(problem: BaseProblem, winner: Candidate) -> Record:
    settings, reported = problem.settings, winner.records[0]
    return {
        "format": FORMAT,
        "arm": winner.arm.name,
        "seed": settings.seeds[0],
        "epoch": reported.get("epoch") or reported["epochs"],
        "scores": {key: value for key, value in reported.items() if key.startswith(("val_", "test_"))},
        **{key: getattr(settings, key) for key in ("data", "model", "model_args")},
        **problem.for_prediction(settings.seeds[0]),
    }


def has_model(folder: Path) -> bool:
    return (folder / DESCRIPTION).is_file() and (folder / WEIGHTS).is_file()


def read_description(folder: Path) -> Record:
    if not has_model(folder):
        raise UserError(
            f"{folder} has no weights: it is from an earlier release, unfinished, or every arm diverged. "
            "Finish it, or run its comparison again with a new --out."
            if (folder / "results.json").is_file()
            else f"{folder} is not the folder of a comparison. Give the one that has results.json."
        )
    try:
        description = json.loads((folder / DESCRIPTION).read_bytes())
        version = description["format"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UserError(f"{folder / DESCRIPTION} is cut off, or does not describe a model.") from None
    if version != FORMAT:
        raise UserError(f"{folder / DESCRIPTION} has format {version}. Upgrade torchreg.")
    return description


def with_weights(model: nn.Module, folder: Path) -> nn.Module:
    """In eval mode, on the CPU."""
    try:
        model.cpu().load_state_dict(torch.load(folder / WEIGHTS, weights_only=True))
    except (pickle.PickleError, EOFError, OSError, ValueError, LookupError, RuntimeError, TypeError) as error:
        reason = " ".join(str(error).splitlines()[:2])
        raise UserError(f"{folder / WEIGHTS} is damaged, or holds another model: {reason}") from None
    return model.eval()
