"""A folder of images by class, read from disk batch by batch."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..errors import UserError
from .examples import Examples, OneByOne, Source

_SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_EXTENSIONS = {
    ".avif",
    ".bmp",
    ".gif",
    ".heic",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}


@dataclass(frozen=True)
class _Images:
    files: list[tuple[Path, int]]
    size: int

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.files[index]
        return read_image(path, self.size), label


def read_image(path: Path, size: int) -> Tensor:
    """RGB from −1 to 1, upright, with white behind what is transparent."""
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
                image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
            image = image.convert("RGBA").resize((size, size), Image.Resampling.BILINEAR)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(
            f"Cannot read the image {path}: {error}. Remove it, or save it as PNG or JPEG."
        ) from None
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return torch.from_numpy(np.array(flat)).permute(2, 0, 1) / 127.5 - 1


def _is_visible(path: Path) -> bool:
    return not any(part.startswith(".") or part in ("__MACOSX", "@eaDir") for part in path.parts)


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and _is_visible(Path(path.name)))


def image_folder(root: Path, size: int) -> Source:
    """ROOT/class/image, or ROOT/train/class/image with optional val and test beside it."""
    top = _subfolders(root)
    is_split = any(p.name.lower() == "train" for p in top) and all(p.name.lower() in _SPLITS for p in top)
    folders = {_SPLITS[path.name.lower()]: path for path in top} if is_split else {"train": root}
    classes = [path.name for path in _subfolders(folders["train"])]
    if len(classes) < 2:
        raise UserError(
            f"{folders['train']} needs at least two subfolders, one for each class, and has {len(classes)}."
        )
    parts, used, digest = {}, set(), hashlib.sha256()
    for split, folder in folders.items():
        files = _labelled_files(folder, classes)
        for path, _ in files:
            read_image(path, size)  # now, and not an hour into training
            digest.update(bytes(path.relative_to(root)) + str(path.stat().st_size).encode())
            used.add(path)
        parts[split] = Examples(OneByOne(_Images(files, size)), torch.arange(len(files)))
    others = [path for path in _files(root) if path not in used]
    note = (
        f"Left out {len(others)} files that are not images in a class folder, such as {others[0]}."
        if others
        else ""
    )
    return Source(
        parts["train"],
        parts.get("val"),
        parts.get("test"),
        len(classes),
        note=note,
        fingerprint=digest.hexdigest(),
    )


def _files(folder: Path) -> list[Path]:
    return sorted(
        path for path in folder.rglob("*") if not path.is_dir() and _is_visible(path.relative_to(folder))
    )


def _labelled_files(folder: Path, classes: list[str]) -> list[tuple[Path, int]]:
    files = []
    for subfolder in _subfolders(folder):
        if subfolder.name not in classes:
            raise UserError(
                f"The class {subfolder} has no folder among the training images. Add one, or remove it."
            )
        images = [path for path in _files(subfolder) if path.suffix.lower() in _EXTENSIONS]
        if not images:
            raise UserError(f"The class folder {subfolder} has no images. Add some, or remove the folder.")
        files += [(path, classes.index(subfolder.name)) for path in images]
    if not files:
        raise UserError(f"{folder} has no class folders. Sort its images into them, or remove it.")
    return files
