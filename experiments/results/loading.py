"""A comparison's folder, opened again."""

from pathlib import Path
from typing import Any

from ..training.arms import Arm
from ..training.models import is_built_in
from . import report, winner
from .outcome import Comparison
from .prediction import fresh_model
from .store import read_results
from .verdict import recommended


def load_comparison(folder: Path, model: Any) -> Comparison:
    results, trained = read_results(folder / "results.json"), None
    arms, tuned = [Arm.of(*each) for each in results["config"]["arms"].items()], results["tuned"]
    arms = [arm.tuned(tuned[arm.name]["value"]) if arm.name in tuned else arm for arm in arms]
    if winner.has_model(folder):
        stored = winner.read_description(folder)
        if model is not None or is_built_in(stored["model"]):
            trained = winner.with_weights(fresh_model(stored, model), folder)
    text = report.text(results, folder, arms).lstrip()
    return Comparison(results["runs"], recommended(results, arms), folder, text, trained)
