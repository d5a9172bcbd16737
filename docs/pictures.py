"""Makes the README's pictures from the default comparison. Run it with `make pictures`; it needs Chromium."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tensorboard.program import TensorBoard

from torchreg_experiments import compare

IMAGES = Path(__file__).with_name("images")


def screenshot(folder: Path, query: str, picture: Path) -> None:
    """What a browser shows first, at this query of a TensorBoard on the folder."""
    board = TensorBoard()
    board.configure(logdir=str(folder), port=0, load_fast="false", reload_task="blocking", reload_interval=0)
    address = board.launch()
    query = query.replace("?", "?forceSVG=true&")  # a canvas may still be empty when the picture is taken
    with TemporaryDirectory() as profile:
        flags = ["--headless", "--disable-gpu", "--hide-scrollbars", "--window-size=1280,720"]
        flags += ["--virtual-time-budget=20000", f"--user-data-dir={profile}", f"--screenshot={picture}"]
        flags += ["--no-sandbox"] * (os.geteuid() == 0)  # its sandbox refuses root
        subprocess.run(["chromium", *flags, address + query], check=True, capture_output=True)


def main() -> None:
    result = compare(out=sys.argv[1] if sys.argv[1:] else None)
    shutil.copy(result.folder / "curves.png", IMAGES)
    link = next(word for word in result.text.split() if word.startswith("http://localhost"))
    screenshot(result.folder, link[link.index("?") :], IMAGES / "tensorboard.png")


if __name__ == "__main__":
    main()
