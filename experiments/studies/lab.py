"""Training through Lightning, for studies that differ in model, loss and what they measure."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning import LightningDataModule, LightningModule, Trainer
from torch import Tensor, nn

from .. import config
from ..data import load_source
from ..data.examples import Batch
from ..data.splits import Problem
from ..training.events import QUIET, Logger, fit, with_cosine_decay

History = dict[str, list[float]]

_LOGGED_STEPS = 50


@dataclass
class Recipe:
    data: Batch | Iterator[Batch] | LightningDataModule  # one full batch, or minibatches
    loss: Callable[..., Tensor]
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
    steps: int
    measure: Callable[[Any], dict[str, float]] = lambda model: {}
    measure_at: Collection[int] = ()  # besides the last step
    cosine_decay: bool = False
    runs_model: bool = False  # then `loss` takes the model, the inputs and the targets


class _Subject(LightningModule):
    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        super().__init__()
        self.model, self.recipe = model, recipe
        self.history: History = {}

    def forward(self, inputs: Tensor) -> Tensor:
        return self.model(inputs)

    def training_step(self, batch: Batch, index: int) -> Tensor:
        given = (self.model, *batch) if self.recipe.runs_model else (self(batch[0]), batch[1])
        loss = self.recipe.loss(*given)
        if (self.global_step + 1) % self.trainer.log_every_n_steps == 0:  # type: ignore[attr-defined]
            self.log("loss/batch", loss)
        return loss

    def configure_optimizers(self) -> Any:
        optimizer = self.recipe.optimizer(self.parameters())
        return with_cosine_decay(optimizer, self.recipe.steps) if self.recipe.cosine_decay else optimizer

    @torch.no_grad()
    def on_train_batch_end(self, outputs: Any, batch: Batch, index: int) -> None:
        if self.global_step in self.recipe.measure_at or self.global_step == self.recipe.steps:
            metrics = self.recipe.measure(self.model)
            self.loggers[0].log_metrics(metrics, self.global_step)
            for key, value in (metrics | {"step": self.global_step}).items():
                self.history.setdefault(key, []).append(value)


@dataclass(frozen=True)
class Lab:
    folder: Path
    data_dir: Path = Path("data")
    device: str = "cpu"

    def fit(self, label: str, model: nn.Module, recipe: Recipe, callback: Any = None) -> History:
        """Trains the model in place, with its events under `label`."""
        if callback is not None:
            callback.verbose = False
        trainer = Trainer(
            logger=Logger(self.folder / label),
            callbacks=callback,
            max_steps=recipe.steps,
            log_every_n_steps=max(1, recipe.steps // _LOGGED_STEPS),
            **QUIET,
        )
        subject, data = _Subject(model, recipe), recipe.data
        batches = itertools.repeat(data, recipe.steps) if isinstance(data, tuple) else data
        fit(trainer, subject, train_dataloaders=batches)
        return subject.history


def linear_model(features: int, *, bias: bool) -> nn.Linear:
    """One output, in float64, starting from zero."""
    model = nn.Linear(features, 1, bias=bias, dtype=torch.float64)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


def noisy_digits() -> Problem:
    """With a fifth of the training labels flipped."""
    defaults = config.parse(["--config", str(Path(__file__).parents[1] / "presets" / "flipped.yaml")])
    return Problem(load_source(defaults), defaults)
