"""What the `Curves` callbacks share."""

import os
from collections.abc import Iterable

from .._core.checks import State
from .._core.evaluation import Evaluator, Loss
from .._core.model.wrappers import unwrap
from .._core.stored import CURVES_FORMAT
from ..validation.board import exists, unused
from ..validation.curves import Curves
from ..validation.held_out import HeldOut, as_drawn
from .callbacks import Hosted


class Drawing(Hosted):
    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = "auto",
        *,
        loss: Loss | str | None = None,
        train: Iterable[object] | None = None,
        test: Iterable[object] | None = None,
        verbose: bool = True,
    ) -> None:
        self.log_dir, self.loss, self.train, self.test, self.verbose = log_dir, loss, train, test, verbose
        self._curves: Curves | None = None
        self._saved: State | None = None

    def _start(self, folder: str, is_the_run_s_own: bool) -> None:
        """`folder` is the trainer's. If other runs may draw there too, each gets a number."""
        saved, host = self._points() if self._host.step else None, self._host
        validation = host.validation(self.loss)
        if self._has_new_data(validation):
            saved = None
        if self.log_dir == "auto" and not is_the_run_s_own:
            goes_on = saved is not None and bool(saved["points"])
            folder = unused(folder, is_taken=lambda each: exists(f"{each}/validation"), back=goes_on)

        def split(name: str, data: Iterable[object]) -> HeldOut:
            evaluator = Evaluator(host.model, validation.evaluator.loss, "Curves")
            return HeldOut(name, data, evaluator, validation.ranks)

        try:
            train = split("train", host.training_data() if self.train is None else self.train)
        except ValueError as error:
            raise ValueError(
                "Curves runs the validation loss on the training data too, so pass train= with batches like "
                f"validation's, or a loss= that takes both. It got: {error.__cause__ or error}"
            ) from error
        self._curves = Curves(
            unwrap(host.model),
            validation.evaluator.loss,
            folder if self.log_dir == "auto" else self.log_dir,
            train=train,
            validation=validation,
            test=None if self.test is None else split("test", self.test),
        )
        self._logged_at = saved["points"][-1]["step"] if saved and saved["points"] else None
        if saved is not None:
            self._curves.load_state_dict(saved)

    def _log(self) -> bool:
        """False if this step has its point already."""
        if self._curves is None or self._logged_at == self._host.step:
            return False
        self._logged_at = self._host.step
        self._curves.log(self._host.step)
        return True

    def _points(self) -> State:
        unstarted = self._saved or {"format": CURVES_FORMAT, "points": []}
        return self._curves.state_dict() if self._curves else unstarted

    def measure(self) -> dict[str, dict[str, float]]:
        """During training: each split's numbers for the model as it is. It adds no point."""
        if self._curves is None:
            raise ValueError("Training has not begun.")
        return {name: as_drawn(split.check()) for name, split in self._curves._splits.items()}

    def report(self) -> str:
        """As `torchreg.Curves.report`."""
        return "Training has not begun." if self._curves is None else self._curves.report()

    def _finish(self, prints: bool) -> None:
        if prints and self.verbose:
            print(f"torchreg: {self.report()}")

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_saved": self._points(), "_curves": None, "_host": None}
