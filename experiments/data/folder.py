"""A folder of images by class, read from disk batch by batch."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..errors import UserError
from .examples import Examples, OneByOne, Source, listed, words_of

_SPLITS = {
    "train": r"train(ing)?",
    "val": r"val(id(ation|ate)?)?|dev|eval(uation)?",
    "test": r"test(ing)?|holdout",
}
_EXTENSIONS = re.compile(r"(?i)\.(avif|bmp|gif|heic|jfif|jpe?g|pgm|png|ppm|tiff?|webp)")


@dataclass(frozen=True)
class _Images:
    files: list[tuple[Path, int]]
    size: int

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.files[index]
        return read_image(path, self.size), label


def is_image(path: Path) -> bool:
    return bool(_EXTENSIONS.fullmatch(path.suffix))


def read_image(path: Path, size: int) -> Tensor:
    """RGB from −1 to 1, upright, with white behind what is transparent."""
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode[0] in "IF":  # deep grey, which `convert` would clip
                image = _eight_bit(image)
            image = image.convert("RGBA").resize((size, size), Image.Resampling.BILINEAR)
    except Exception as error:  # a damaged header can raise nearly anything
        raise UserError(f"Cannot read the image {path}: {error}. Remove it, or save it as PNG.") from None
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return torch.from_numpy(np.array(flat)).permute(2, 0, 1) / 127.5 - 1


def _eight_bit(image: Image.Image) -> Image.Image:
    values, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not ((values >= 0) & (values <= white)).all():
        raise ValueError(
            f"its values must lie from 0 to {white:,}, and reach from {values.min():g} to {values.max():g}"
        )
    return Image.fromarray((values.astype(np.float64) * 255 / white + 1e-6).astype(np.uint8))


def _is_visible(path: Path) -> bool:
    return not any(part.startswith(".") or part in ("__MACOSX", "@eaDir") for part in path.parts)


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and _is_visible(Path(path.name)))


def image_folder(root: Path, size: int) -> Source:
    """ROOT/class/image, or ROOT/train/class/image with optional val and test beside it."""
    folders = _split_folders(root)
    classes = [path.name for path in _subfolders(folders["train"])]
    if len(classes) < 2:
        raise UserError(
            f"{folders['train']} needs at least two subfolders, one for each class, and has {len(classes)}."
        )
    parts, used, digest = {}, set(), hashlib.sha256()
    darkest, brightest, seen = 1.0, -1.0, dict[str, int]()
    for split, folder in folders.items():
        files = _labelled_files(folder, classes)
        groups = []
        for path, _ in files:
            image = read_image(path, size)  # now, and not an hour into training
            darkest, brightest = min(darkest, image.min().item()), max(brightest, image.max().item())
            digest.update(bytes(path.relative_to(root)) + str(path.stat().st_size).encode())
            used.add(path)
            groups.append(seen.setdefault(hashlib.sha256(image.numpy().tobytes()).hexdigest(), len(seen)))
        names = [path.relative_to(root).as_posix() for path, _ in files]
        copies = np.array(groups) if len(set(groups)) > len(groups) / 10 else None
        fetch, labels = OneByOne(_Images(files, size)), np.array([label for _, label in files])
        parts[split] = Examples(fetch, torch.arange(len(files)), names, copies, labels)
    others = [path for path in all_files(root) if path not in used]
    if brightest - darkest < 0.02:
        raise UserError(f"The images in {root} are all blank. Deep grey must span 0 to 65,535, or 0 to 1.")
    note = f"Classes: {listed(classes)}."
    if others:
        note += f" Left out {len(others)} files that are not images in a class folder, such as {others[0]}."
    return Source(
        parts["train"],
        parts.get("val"),
        parts.get("test"),
        classes=len(classes),
        note=note,
        fingerprint=digest.hexdigest(),
        content=hashlib.sha256("".join(seen).encode()).hexdigest(),
        how_split="by its folders where it has them, and else at random, with equal images in one split",
        encoding={"target": "class", "classes": classes},
    )


def _split_of(folder: Path) -> str | None:
    """Also for a name such as "seg_train" or "Training Set"."""
    words = words_of(folder.name).split()
    for split, pattern in _SPLITS.items():
        if any(re.fullmatch(f"({pattern})(set|data|images)?", word) for word in words):
            return split
    return None


def _split_folders(root: Path) -> dict[str, Path]:
    """A class may be called "train" too, but then it holds images and no other split lies beside it."""
    named = [(split, path) for path in _subfolders(root) if (split := _split_of(path))]
    folders = dict(named)
    nested = [path for _, path in named if len(_subfolders(path)) > 1]
    is_alone = len(named) == len(_subfolders(root))
    if len(folders) < 2 and not (nested and ("train" in folders)) and not (named and is_alone):
        return {"train": root}
    if "train" not in folders or len(folders) < len(named):
        raise UserError(
            f"{root} seems to hold splits: {listed([path.name for _, path in named])}. Keep one folder named "
            "train, and at most one each for val and test. If these are classes, rename them."
        )
    return folders


def all_files(folder: Path) -> list[Path]:
    """Also behind symbolic links, with each folder once."""
    files, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = Path(parent).resolve()
        if real in seen or real in folder.resolve().parents:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if _is_visible(Path(name)))
        files += [Path(parent, name) for name in names if _is_visible(Path(name))]
    return sorted(files)


def _labelled_files(folder: Path, classes: list[str]) -> list[tuple[Path, int]]:
    files = []
    for subfolder in _subfolders(folder):
        if subfolder.name not in classes:
            raise UserError(
                f"The class {subfolder} has no folder among the training images. Add one, or remove it."
            )
        images = [path for path in all_files(subfolder) if is_image(path)]
        if not images:
            raise UserError(f"The class folder {subfolder} has no images. Add some, or remove the folder.")
        files += [(path, classes.index(subfolder.name)) for path in images]
    if not files:
        raise UserError(f"{folder} has no class folders. Sort its images into them, or remove it.")
    return files
