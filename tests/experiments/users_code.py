"""A user's own file. The tests copy it to mine.py in an empty folder."""

import threading

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Module):
    def __init__(self, num_outputs, hidden=16):
        super().__init__()
        self.body, self.head = nn.LazyLinear(hidden), nn.Linear(hidden, num_outputs)

    def forward(self, x):
        return self.head(self.body(x.flatten(1)).tanh())


class Gated(Net):
    def forward(self, x):
        hidden = self.body(x.flatten(1))
        return self.head(hidden * hidden.sigmoid())


class Data(lightning.LightningDataModule):
    def __init__(self, regression=False):
        super().__init__()
        self.regression = regression

    def _loader(self, count, seed):
        x = torch.randn(count, 5, generator=torch.Generator().manual_seed(seed))
        y = x[:, :2] * 2 if self.regression else x[:, :3].argmax(1)
        return DataLoader(TensorDataset(x, y), batch_size=16, shuffle=seed == 0)

    def train_dataloader(self):
        return self._loader(64, 0)

    def val_dataloader(self):
        return self._loader(21, 1)

    def test_dataloader(self):
        return self._loader(37, 2)


def records(count, seed):
    x = torch.randn(count, 5, generator=torch.Generator().manual_seed(seed))
    return [{"features": row, "labels": (row[:3] > 0).float(), "id": "text"} for row in x]


class MultiLabel(lightning.LightningModule):
    """Its own loss, optimizer, metric and loaders, with dicts as batches."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(5, 16), nn.Dropout(0.1), nn.Tanh(), nn.Linear(16, 3))

    def training_step(self, batch, index):
        loss = nn.functional.binary_cross_entropy_with_logits(self.net(batch["features"]), batch["labels"])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, index):
        self.log("val_acc", ((self.net(batch["features"]) > 0) == batch["labels"]).float().mean())

    def configure_optimizers(self):
        return torch.optim.RMSprop(self.parameters(), 0.02)

    def train_dataloader(self):
        return DataLoader(records(64, 0), 16, shuffle=True)

    def val_dataloader(self):
        return DataLoader(records(21, 1), 16)

    def test_dataloader(self):
        return DataLoader(records(37, 2), 16)


class Manual(MultiLabel):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, index))
        self.optimizers().step()

    def validation_step(self, batch, index):
        return nn.functional.binary_cross_entropy_with_logits(self.net(batch["features"]), batch["labels"])


class Indirect(MultiLabel):
    def __init__(self):
        super().__init__()
        self.run = lambda x: self.net(x)

    def training_step(self, batch, index):
        return nn.functional.binary_cross_entropy_with_logits(self.run(batch["features"]), batch["labels"])


class Busy(MultiLabel):
    """Its own scheduler, callbacks and logging, and attributes that deepcopy refuses."""

    def __init__(self):
        super().__init__()
        self.losses, self.lock = [], threading.Lock()

    def setup(self, stage):
        self.net[-1] = nn.Linear(16, 3)

    def training_step(self, batch, index):
        self.losses.append(super().training_step(batch, index))
        return self.losses[-1]

    def validation_step(self, batch, index):
        loss = nn.functional.binary_cross_entropy_with_logits(self.net(batch["features"]), batch["labels"])
        self.log("val_loss", loss, batch_size=len(batch["labels"]))
        self.logger.experiment.add_histogram("labels", batch["labels"], self.global_step)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}

    def configure_callbacks(self):
        return [EarlyStopping("val_loss"), LearningRateMonitor(), ModelCheckpoint(monitor="val_loss")]
