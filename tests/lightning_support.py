"""A LightningModule for the tests."""

import os
import pickle
from functools import partial

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader

import torchreg
from tests.support import by_hand, data_loss, mlp
from torchreg.lightning import Constrain, Regularize


class Task(LightningModule):
    """Each batch is a function of the step, so that a resumed run and every rank see the same ones."""

    def __init__(self, l2: float = 0.0, lr: float = 0.01, optimizer: str = "Adam", fused: bool = False):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.l2 = mlp(dtype=torch.float32), l2
        self.make = partial(getattr(torch.optim, optimizer), lr=lr, **({"fused": True} if fused else {}))

    def training_step(self, batch, index):
        self.log("loss", loss := data_loss(self.net, self.global_step))
        return loss + by_hand(self.net, l2=self.l2) if self.l2 else loss

    def train_dataloader(self):
        return DataLoader(range(20))

    def configure_optimizers(self):
        return self.make(self.parameters())


def trainer(*callbacks, **options):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    return Trainer(
        callbacks=list(callbacks), **quiet | {"max_steps": 6, "accelerator": "cpu", "devices": 1} | options
    )


class Shardable(Task):
    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            for layer in self.net[::2]:
                torch.distributed.fsdp.fully_shard(layer, mesh=self.device_mesh["data_parallel"])


def fit_and_save(path, **options):
    penalty = torchreg.L1(0.001) + torchreg.SpectralNorm(0.01)
    callbacks = [
        Regularize(penalty, mode="proximal", schedule=torchreg.schedules.Budget(0.05)),
        Constrain(torchreg.L2(), bound=10.0),
    ]
    callbacks = pickle.loads(pickle.dumps(callbacks))  # as on the way to a spawned process
    fitter = trainer(
        *callbacks, log_every_n_steps=2, enable_checkpointing=True, default_root_dir=path, **options
    )
    fitter.fit(Shardable())


def fit_on_a_rank(folder, rank):
    """As under torchrun."""
    os.environ.update(LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE="2")
    sharded = ModelParallelStrategy(2, 1, save_distributed_checkpoint=False, process_group_backend="gloo")
    for name, strategy in {"ddp": "ddp", "fsdp2": sharded}.items():
        fit_and_save(folder / name, strategy=strategy, devices=2)
