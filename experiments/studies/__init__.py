"""`torchreg study`: each module draws one idea, in `run(lab) -> (figure, results)`."""

import importlib
import itertools
from pathlib import Path

import torch

from ..errors import UserError
from ..results.store import FORMAT, write_json
from ..training.events import tensorboard_command
from .lab import Lab


def run_study(name: str, out: Path | None, data_dir: Path, device: str) -> None:
    numbered = (Path("runs", f"{name}-{number}") for number in itertools.count(1))
    folder = out or next(each for each in numbered if not each.exists())
    if folder.exists() and not (folder.is_dir() and all(p.name.startswith(".") for p in folder.iterdir())):
        raise UserError(f"{folder} is in use, and results are never overwritten. Choose a new --out.")
    if device == "cuda" and not torch.cuda.is_available():
        raise UserError("PyTorch finds no GPU. Leave out --device.")
    folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # the models are too small to gain from more
    print(f"Running the {name} study.", flush=True)
    figure, results = importlib.import_module(f".{name}", __name__).run(Lab(folder, data_dir, device))
    figure.savefig(folder / f"{name}.png")
    write_json(folder / "results.json", {"format": FORMAT, "study": name, **results})
    print(f"The picture is {folder / name}.png. To explore the runs:\n  {tensorboard_command(folder)}")
