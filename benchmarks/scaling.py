"""Costs that must grow in proportion: a sum of many penalties, and reading a large table."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from torch import nn

import torchreg
from torchreg_experiments import config
from torchreg_experiments.data import load_source

from .timing import ratios

_LAYERS = 200


def sum_table(device: torch.device) -> None:
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(_LAYERS))).to(device)
    single = torchreg.L2(1e-4)
    many = torchreg.Sum([torchreg.L2(1e-4 * 0.99**i, include=f"{i}.weight") for i in range(_LAYERS)])
    costs, unit = ratios(
        {"sum": lambda: many(model).backward()}, lambda: single(model).backward(), model.zero_grad, device, 3
    )
    print(
        f"\nAs a loss term, a Sum of {_LAYERS} takes {costs['sum']:.1f} times one L2's {1e3 * unit:.1f} ms."
    )


def reading_table(device: torch.device) -> None:
    print("\n| Rows × columns | Seconds, from the file to the inputs |\n|---|---|")
    for shape in ((5000, 20), (50_000, 20), (2000, 400)):
        with TemporaryDirectory() as folder:
            file = Path(folder, "table.csv")
            numbers = np.random.default_rng(0).normal(size=shape).round(4)
            pd.DataFrame(numbers).add_prefix("x").to_csv(file, index=False)
            settings, start = config.parse([f"--data={file}", "--target=x0"]), time.perf_counter()
            load_source(settings)
            print(f"| {shape[0]:,} × {shape[1]} | {time.perf_counter() - start:.2f} |", flush=True)
