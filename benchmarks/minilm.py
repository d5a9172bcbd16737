"""Halves a pretrained MiniLM's multiply-adds while it is fine-tuned, in three ways."""

import argparse
import multiprocessing
import statistics
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_model
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

import torchreg
from torchreg.transformers import Regularize

from .suite.data import ENCODER, LIBRARIES, sentences
from .timing import seconds

METHODS = ("dense", "ChannelLasso", "magnitude", "half the layers")
_STEPS, _BATCH = 240, 16


def _build(method: str) -> Any:
    layers = 3 if method == "half the layers" else 6
    kind = transformers.AutoModelForSequenceClassification
    return kind.from_pretrained(ENCODER, num_labels=len(LIBRARIES), num_hidden_layers=layers)


def _batch(ids: Tensor) -> dict[str, Tensor]:
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


class _ByMagnitude(transformers.TrainerCallback):
    """After a third of the steps, it zeroes the smaller half of each layer's heads and units for good."""

    @torch.no_grad()
    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if state.global_step != _STEPS // 3:
            return
        for layer in parts["model"].bert.encoder.layer:
            heads = (
                layer.attention.self.value,
                layer.attention.output.dense,
                layer.attention.self.num_attention_heads,
            )
            units = layer.intermediate.dense, layer.output.dense, layer.intermediate.dense.out_features
            for maker, reader, count in (heads, units):
                columns = reader.weight.view(len(reader.weight), count, -1)
                sizes = maker.weight.view(count, -1).square().sum(1) + columns.square().sum((0, 2))
                columns[:, sizes.argsort()[: count // 2]] = 0
        torchreg.keep_zeros(parts["model"], parts["optimizer"])


def _fine_tune(folder: Path, method: str, seed: int) -> None:
    if (file := folder / f"{method}-{seed}.safetensors").exists():
        return
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    (ids, labels), *_ = sentences(seed, train=_STEPS * _BATCH)
    transformers.set_seed(seed)
    model, example = _build(method), _batch(ids[:2])
    model.bert.embeddings.requires_grad_(False)
    penalty = torchreg.ChannelLasso(
        example_inputs=example, count="macs", multiple=8, include="bert.encoder.*"
    )
    target = torchreg.schedules.TargetSparsity(0.5, hold=True, steps=2 * _STEPS // 3)
    callbacks = {
        "ChannelLasso": Regularize(penalty, mode="proximal", schedule=target),
        "magnitude": _ByMagnitude(),
    }
    with tempfile.TemporaryDirectory() as scratch:
        options: dict[str, Any] = {
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
            "use_cpu": True,
        }
        arguments = transformers.TrainingArguments(
            scratch,
            max_steps=_STEPS,
            per_device_train_batch_size=_BATCH,
            learning_rate=2e-4,
            warmup_steps=20,
            seed=seed,
            **options,
        )
        rows: Any = [_batch(row) | {"labels": label} for row, label in zip(ids, labels, strict=True)]
        own = [callbacks[method]] if method in callbacks else []
        transformers.Trainer(model, arguments, train_dataset=rows, callbacks=own).train()
    save_model(torchreg.compact(model.eval(), example_inputs=example, verbose=False), str(file))


@torch.no_grad()
def _measure(folder: Path, seed: int) -> dict[str, tuple[float, float, float]]:
    """Accuracy, MACs and seconds for a batch of 64. The models take turns, so that drift cancels."""
    models = {
        method: torchreg.load_compact(
            _build(method), load_file(folder / f"{method}-{seed}.safetensors")
        ).eval()
        for method in METHODS
    }
    ids, labels = sentences(seed, train=_STEPS * _BATCH)[2]
    batches = list(map(_batch, ids.split(64)))
    answers: dict[str, list[Tensor]] = {method: [] for method in METHODS}

    def answer(method: str, batch: dict[str, Tensor]) -> None:
        answers[method].append(models[method](**batch).logits.argmax(1))

    times = [{m: seconds(partial(answer, m, batch), ids.device) for m in METHODS} for batch in batches]
    figures = {}
    for method, model in models.items():
        with FlopCounterMode(display=False) as counter:
            model(**_batch(ids[:1]))
        accuracy = (torch.cat(answers[method]) == labels).float().mean().item()
        figures[method] = accuracy, counter.get_total_flops() / 2, statistics.median(t[method] for t in times)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.minilm", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/minilm"), help="models in it are used again")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        for run in [pool.submit(_fine_tune, options.out, m, seed) for seed in options.seeds for m in METHODS]:
            run.result()
    torch.set_num_threads(1)
    results = [_measure(options.out, seed) for seed in options.seeds]
    print("| Model | Accuracy % by seed | Mean | MACs | Speed |\n" + "|---" * 5 + "|")
    for method in METHODS:
        accuracies = [100 * result[method][0] for result in results]
        macs = statistics.fmean(result[method][1] / result["dense"][1] for result in results)
        speed = statistics.fmean(result["dense"][2] / result[method][2] for result in results)
        each = ", ".join(f"{accuracy:.1f}" for accuracy in accuracies)
        print(f"| {method} | {each} | {statistics.fmean(accuracies):.1f} | {macs:.0%} | {speed:.2f}× |")


if __name__ == "__main__":
    main()
