"""A Lightning project as people have one."""

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningDataModule, LightningModule
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassF1Score

from tests.validation.classes import TRAIN, VAL, network


def loader(rows, size=32, **options):
    return DataLoader(TensorDataset(*rows), size, **options)


class Data(LightningDataModule):
    def train_dataloader(self):
        return loader(TRAIN)

    def val_dataloader(self):
        return loader(VAL, 64)

    test_dataloader = val_dataloader


class Classifier(LightningModule):
    def __init__(self, lr: float = 0.02):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.f1 = network(), MulticlassF1Score(4)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.f1.update(logits := self(batch[0]), batch[1])
        self.log("val_loss", F.cross_entropy(logits, batch[1]), sync_dist=True)
        self.log("val_f1", self.f1)

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=3)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}


@torch.no_grad()
def f1(model, rows=VAL):
    return MulticlassF1Score(4)(model(rows[0]), rows[1]).item()
