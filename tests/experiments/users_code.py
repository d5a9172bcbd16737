"""A user's own file. The tests copy it to mine.py in an empty folder."""

import lightning
import torch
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
