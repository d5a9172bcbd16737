"""The data sets that have a name."""

import contextlib
import io
import socket
import tempfile
from pathlib import Path
from typing import Any

import torch
from sklearn import datasets
from torch import Tensor

from ..config import TORCHVISION_DATA
from ..errors import UserError
from .examples import Source, in_memory

DIABETES_FEATURES = ["age", "sex", "bmi", "bp", "s1", "s2", "s3", "s4", "s5", "s6"]
_PATIENCE = 10  # seconds without an answer, after which a download counts as offline


def diabetes() -> tuple[Tensor, Tensor]:
    """Features and target, standardised, in float64."""
    x, y = map(torch.tensor, datasets.load_diabetes(return_X_y=True))
    return (x - x.mean(0)) / x.std(0, correction=0), (y - y.mean()) / y.std(correction=0)


def bundled(name: str) -> Source:
    if name == "diabetes":
        x, y = diabetes()
        unit = float(datasets.load_diabetes().target.std())
        return Source(in_memory(x.float(), y.float()), in_memory=True, is_table=True, target_unit=unit)
    digits = datasets.load_digits()
    images = torch.tensor(digits.images / 16).float()[:, None]
    examples = in_memory(images - images.mean(0), torch.tensor(digits.target))
    return Source(examples, classes=10, test_size=1197, in_memory=True)


def from_torchvision(name: str, folder: Path) -> Source:
    train, test = _read(name, folder)
    pixels = [torch.as_tensor(part.data) for part in (train, test)]
    pixels = [p[:, None] if p.ndim == 3 else p.permute(0, 3, 1, 2).contiguous() for p in pixels]
    sample = pixels[0][:10_000].float()
    mean, std = sample.mean((0, 2, 3), keepdim=True), sample.std((0, 2, 3), keepdim=True)
    first, second = (
        in_memory(images, torch.as_tensor(part.targets), lambda x: (x - mean) / std)
        for images, part in zip(pixels, (train, test), strict=True)
    )
    return Source(first, test=second, classes=10, in_memory=True)


def _read(name: str, folder: Path) -> list[Any]:
    import torchvision

    kind = getattr(torchvision.datasets, TORCHVISION_DATA[name])
    archives = [file for file, _ in kind.resources] if hasattr(kind, "resources") else [kind.filename]
    inner = Path(kind.__name__, "raw") if hasattr(kind, "resources") else Path()

    def both(root: Path | str, download: bool = False) -> list[Any]:
        return [kind(root, train=train, download=download) for train in (True, False)]

    with contextlib.suppress(RuntimeError):
        return both(folder)
    places = folder / inner, folder
    place = next((each for each in places if all((each / file).is_file() for file in archives)), None)
    timeout = socket.getdefaulttimeout()
    try:
        if place is not None:  # unpacked elsewhere, because the folder may be read-only
            with tempfile.TemporaryDirectory() as root:
                (Path(root) / inner).mkdir(parents=True, exist_ok=True)
                for file in archives:
                    torchvision.datasets.utils.extract_archive(place / file, Path(root) / inner)
                return both(root)
        socket.setdefaulttimeout(_PATIENCE)
        with contextlib.redirect_stdout(io.StringIO()):
            return both(folder, download=True)
    except (RuntimeError, OSError, EOFError) as error:
        reason = "could not be downloaded" if place is None else "has a damaged file"
        raise UserError(
            f"{name} {reason} ({str(error).strip().splitlines()[-1]}). Put {', '.join(archives)} in "
            f"{folder.resolve()}, or point --data-dir at a folder that has them."
        ) from None
    finally:
        socket.setdefaulttimeout(timeout)
