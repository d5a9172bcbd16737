"""Data sets, and how a seed splits them."""

from pathlib import Path

from ..config import COLUMN_FLAGS, TORCHVISION_DATA, Settings
from ..errors import UserError
from .builtin import bundled, from_torchvision
from .examples import Source
from .folder import image_folder
from .own import OwnData, as_source, own_data

_BUNDLED = ("digits", "diabetes")
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")


def _is_table(settings: Settings) -> bool:
    path = Path(settings.data).expanduser()
    return not path.is_dir() and (path.suffix.lower() in _TABLE_SUFFIXES or path.is_file())


def is_own(settings: Settings) -> bool:
    """Whether the data comes from the user's code."""
    is_named = settings.data in (*_BUNDLED, *TORCHVISION_DATA)
    return not (is_named or Path(settings.data).expanduser().is_dir() or _is_table(settings))


def load_source(settings: Settings, own: OwnData | None = None) -> Source:
    name, path = settings.data, Path(settings.data).expanduser()
    for key in COLUMN_FLAGS:
        if getattr(settings, key) is not None and not _is_table(settings):
            raise UserError(f"{key} is for a CSV file, and {name} is none.")
    if own or is_own(settings):
        return as_source(own or own_data(settings))
    if settings.data_args:
        raise UserError(f"data_args are for your own LightningDataModule, and {name} takes none.")
    if name in TORCHVISION_DATA:
        return from_torchvision(name, Path(settings.data_dir).expanduser())
    if name in _BUNDLED:
        return bundled(name)
    if path.is_dir():
        return image_folder(path, settings.image_size or 32)
    from .table import table  # pandas takes a while to import

    return table(path, settings)
