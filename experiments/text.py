"""Turning a user's file into text."""

from pathlib import Path

from charset_normalizer import from_bytes

from .errors import UserError


def read_text(path: Path, most_megabytes: int) -> str:
    if path.stat().st_size > most_megabytes * 10**6:
        raise UserError(f"{path} is over the limit of {most_megabytes} MB.")
    # Among all encodings, a few accents look like any of a dozen.
    match = from_bytes(
        path.read_bytes(), cp_isolation=["utf_8", "utf_16", "utf_32", "cp1252"], threshold=1
    ).best()
    if match is None:
        raise UserError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return str(match)
