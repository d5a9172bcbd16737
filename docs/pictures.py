"""Makes the manual's pictures from the default comparison. Run it with `make pictures`; it needs Chromium."""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright
from tensorboard.program import TensorBoard

from torchreg_experiments import compare
from torchreg_experiments.results.board import link

IMAGES = Path(__file__).with_name("images")


def screenshot(folder: Path, picture: Path) -> None:
    """TensorBoard's chart of the loss at full size, for no penalty and the line."""
    board = TensorBoard()
    board.configure(logdir=str(folder), port=0, load_fast="false", reload_task="blocking", reload_interval=0)
    query = link(["none", "auto"]).partition("?")[2].replace("%7Cval", "")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1200, "height": 660})
        page.goto(f"{board.launch()}?forceSVG=true&{query}")  # a canvas may still be empty when it is taken
        page.get_by_label("Close side pane").click()
        page.get_by_label("Toggle full size mode").first.click()
        page.mouse.move(0, 0)
        page.wait_for_timeout(3000)
        page.screenshot(path=picture)


def main() -> None:
    result = compare(out=sys.argv[1] if sys.argv[1:] else None)
    shutil.copy(result.folder / "curves.png", IMAGES)
    screenshot(result.folder, IMAGES / "tensorboard.png")


if __name__ == "__main__":
    main()
