"""Data sets, and how a seed splits them."""

from pathlib import Path

from ..errors import UserError
from ..settings import TORCHVISION_DATA, Settings
from .builtin import bundled, from_torchvision
from .examples import Source
from .folder import image_folder
from .own import own_datamodule


def load_source(settings: Settings) -> Source:
    name, folder = settings.data, Path(settings.data).expanduser()
    is_own = not (name in ("digits", "diabetes", *TORCHVISION_DATA) or folder.is_dir())
    if settings.data_args and not is_own:
        raise UserError(f"data_args are for your own LightningDataModule, and {name} takes none.")
    if is_own:
        return own_datamodule(name, settings.data_args)
    if name in TORCHVISION_DATA:
        return from_torchvision(name, Path(settings.data_dir).expanduser())
    return (
        bundled(name) if name in ("digits", "diabetes") else image_folder(folder, settings.image_size or 32)
    )
