"""The real Trainer, on tiny models."""

import torch
import transformers
from torch import nn

import torchreg.transformers  # noqa: F401
from tests.support import mlp

TEXTS = [
    {"input_ids": ids, "labels": ids}
    for ids in torch.randint(30, (48, 8), generator=torch.Generator().manual_seed(0))
]


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=30, n_positions=8, n_embd=24, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config)


class Regression(nn.Module):
    """In float64 and with no dropout, so that runs on other CPUs agree."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = mlp(6, 5, 2)

    def forward(self, input_ids, labels):
        values = input_ids.double() / 15 - 1
        return {"loss": nn.functional.mse_loss(self.net(values[:, :6]), values[:, 6:])}


def trainer(folder, *callbacks, model=None, evaluates=True, kind=transformers.Trainer, **options):
    defaults = {
        "max_steps": 8,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "use_cpu": True,
        "learning_rate": 0.01,
        "logging_steps": 4,
        "save_steps": 3,
        "report_to": "none",
        "disable_tqdm": True,
    }
    return kind(
        gpt2() if model is None else model,
        transformers.TrainingArguments(str(folder), **defaults | options),
        train_dataset=TEXTS[:24],
        eval_dataset=TEXTS[24:] if evaluates else None,
        callbacks=list(callbacks),
    )
