"""A comparison's settings, from presets, a YAML file and flags. No torch is imported, so --help is quick."""

import argparse
import csv
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NoReturn

from jsonargparse import ArgumentError, ArgumentParser

from .config_file import read_yaml
from .errors import UserError

TORCHVISION_DATA = {"fashion-mnist": "FashionMNIST", "mnist": "MNIST", "cifar10": "CIFAR10"}
_LIMITS = {"image_size": 2048, "lr": 1e30}
_MOST_ARMS = 100
# A logged number declares no direction, so only these words, whole, may leave it out.
_DIRECTIONS = dict.fromkeys(
    ["acc", "accuracy", "auc", "auroc", "f1", "precision", "recall", "r2", "iou", "dice"], "max"
)
_DIRECTIONS |= dict.fromkeys(["loss", "err", "error", "mse", "rmse", "mae", "nll", "perplexity"], "min")
_LISTS = ("keep_columns", "drop", "gap")
COLUMN_FLAGS = ("target", "group", "time", *_LISTS)
_ADDED_AFTER_FORMAT_1 = ("auto", "monitor", "monitor_mode", *COLUMN_FLAGS)
# The default arms' strengths were found with these settings, and hold for no others.
_TUNED_FOR = ("data", "model", "model_args", "label_noise", "train_size", "image_size", "optimizer", "task")


def _preset(name: str) -> dict[str, Any]:
    return read_yaml(Path(__file__).parent / "presets" / f"{name}.yaml")


def _flag(help: str) -> Any:
    return field(metadata={"help": help})


@dataclass
class Settings:
    out: str | None = _flag("The output folder; by default one under runs/ that is named after the settings.")
    data: str = _flag(
        "digits, diabetes, fashion-mnist, mnist, cifar10, a folder of images by class, a CSV file, "
        "or the import path of a LightningDataModule."
    )
    data_dir: str = _flag("Where torchvision's data sets are read from or downloaded to.")
    data_args: dict[str, Any] = _flag("Arguments of your LightningDataModule, as in --data-args.root=x.")
    target: str | None = _flag("The column of a CSV file to predict.")
    keep_columns: list[str] | None = _flag("Columns to learn from although they seem to number the rows.")
    drop: list[str] | None = _flag("Columns to leave out, as in --drop=[ticket,name].")
    gap: list[str] | None = _flag("Values that stand for a gap, as in --gap=-200 or --gap=[9999,unknown].")
    group: str | None = _flag("A column such as a patient's id. Rows that share its value stay in one split.")
    time: str | None = _flag("A column of dates or numbers. Validation and test take the latest rows.")
    task: Literal["classification", "regression"] | None = _flag("By default, float targets mean regression.")
    train_size: int | None = _flag(
        "Training examples: 300 for digits, 2000 for torchvision's sets, else all."
    )
    val_size: int | None = _flag(
        "Validation examples: 300 for digits, 2000 for torchvision's sets, else 15%%."
    )
    label_noise: float = _flag("The share of training labels to flip.")
    image_size: int | None = _flag("Resizes images to this side; 32 for a folder.")
    model: str = _flag("mlp, cnn, a torchvision classifier's name, or the import path of an nn.Module.")
    model_args: dict[str, Any] = _flag("Arguments of the model, as in --model-args.width=256.")
    epochs: int = _flag("Epochs per run; 50, or 120 for digits.")
    batch_size: int | None = _flag("Examples per step, over all devices: 64, 32 for digits, or your own.")
    optimizer: Literal["adam", "sgd"] = _flag("Adam, or SGD with momentum 0.9.")
    lr: float = _flag("The learning rate; 0.005 for digits, and 0.002 for torchvision's sets.")
    lr_decay: Literal["none", "cosine"] = _flag("How it falls; cosine for torchvision's sets.")
    seeds: list[int] = _flag("Each arm runs once per seed, as in --seeds=[0,1,2].")
    arms: dict[str, Any] = _flag(
        "Names mapped to a penalty with its options, label_smoothing, dropout or keep_best."
    )
    only: list[str] | None = _flag("Runs just these arms, as in --only=[none,l2].")
    tune: bool = _flag("First searches each arm's strength on validation data.")
    tune_seeds: list[int] = _flag("The seeds of that search.")
    auto: bool = _flag("Each arm finds its own strength; the default on other data or models.")
    monitor: str | None = _flag(
        "What runs are judged by: val_accuracy, val_balanced_accuracy, val_auc, val_rmse, val_r2, or a "
        "metric that your validation_step logs."
    )
    monitor_mode: Literal["min", "max"] | None = _flag(
        "It may be left out for a usual name, such as accuracy or loss."
    )
    trainer: dict[str, Any] = _flag("Options of Lightning's Trainer, as in --trainer.accelerator=gpu.")

    def identity(self) -> dict[str, Any]:
        """Everything that decides the results. Newer settings count only if set, so old folders match."""
        ignored = ["out", "data_dir", "only", *(k for k in _ADDED_AFTER_FORMAT_1 if not getattr(self, k))]
        return {key: value for key, value in asdict(self).items() if key not in ignored}


class Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(message.removeprefix("Validation failed: "))


def _spellings(name: str) -> list[str]:
    return sorted({f"--{name}", f"--{name.replace('_', '-')}"})


def _parser() -> Parser:
    parser = Parser(
        prog="torchreg compare",
        description="Trains one model with and without each regularizer, and compares them.",
        print_config=None,
        exit_on_error=False,
        allow_abbrev=False,
    )
    parser.add_argument("--config", type=str | None, help="A YAML file with any of these settings.")
    defaults: dict[str, Any] = _preset("compare") | {"arms": {}}
    for item in fields(Settings):
        names = _spellings(item.name)
        kind: dict[str, Any] = {"action": "store_true"} if item.type is bool else {"type": item.type}
        parser.add_argument(*names, default=defaults.get(item.name), help=item.metadata["help"], **kind)
    return parser


def parse(argv: Sequence[str]) -> Settings:
    return parse_with_keys(argv)[0]


def parse_with_keys(argv: Sequence[str], keywords: Mapping[str, Any] = {}) -> tuple[Settings, set[str]]:
    """Also the settings that the user gave, by flag, config or keyword."""
    parser, (columns, arguments) = _parser(), _column_flags([_with_underscores(word) for word in argv])
    config = parser.parse_args(arguments).config
    own = read_yaml(Path(config).expanduser()) if config else {}
    own = {str(key).replace("-", "_"): value for key, value in own.items()} | dict(keywords)
    names, source = [item.name for item in fields(Settings)], config or "the arguments"
    for key in own.keys() - set(names):
        raise unknown_key(key, source, names)
    flagged = {re.split(r"[=.]", word[2:])[0].replace("-", "_") for word in argv if word.startswith("--")}
    # The parser would read the quoted text '007' as a number, so it does not see these.
    verbatim = {key: own[key] for key in ("model_args", "data_args") if isinstance(own.get(key), dict)}
    columns = {key: own[key] for key in COLUMN_FLAGS if own.get(key) is not None} | columns
    columns = {key: _names(key, value) for key, value in columns.items()}
    parsed = {key: value for key, value in own.items() if key not in (*verbatim, *COLUMN_FLAGS)}
    _check_arms(own.get("arms"))

    def over(presets: dict[str, Any]) -> Settings:
        try:
            layers = parser.parse_object(_preset("compare") | presets | parsed)
        except (UserError, ArgumentError) as error:
            raise UserError(f"In {source}: {error}") from None
        values = parser.parse_args(arguments, namespace=layers).as_dict()
        values |= {key: base | (values[key] or {}) for key, base in verbatim.items()}
        return Settings(**{name: (values | columns)[name] for name in names})

    data, keys = over({}).data, flagged | own.keys()
    own_preset = "torchvision" if data in TORCHVISION_DATA else "digits" if data == "digits" else None
    settings = _checked(over(_preset(own_preset) if own_preset else {}))
    usual = _preset("compare") | _preset("digits")
    if not (keys & {"arms", "auto"} or settings.tune):
        settings.auto = any(getattr(settings, key) != usual.get(key) for key in _TUNED_FOR)
    return settings, keys


def _column_flags(argv: list[str]) -> tuple[dict[str, Any], list[str]]:
    """They are taken out first, because the other flags' values are read as YAML."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in COLUMN_FLAGS:
        parser.add_argument(*_spellings(name), dest=name, default=argparse.SUPPRESS)
    try:
        found, rest = parser.parse_known_args(argv)
    except argparse.ArgumentError as error:
        raise UserError(str(error)) from None
    return vars(found), rest


def _names(key: str, value: object) -> str | list[str]:
    if key not in _LISTS:
        return str(value)
    if isinstance(value, str) and re.fullmatch(r"\[.*\]", value):
        quote = "'" if re.search(r"[\[,] *'", value) else '"'
        value = next(csv.reader([value[1:-1]], skipinitialspace=True, quotechar=quote), [])
    return list(map(str, value if isinstance(value, list) else [value]))


def _check_arms(arms: object) -> None:
    if isinstance(arms, dict) and len(arms) > _MOST_ARMS:
        raise UserError(f"There are {len(arms)} arms, which is more than the limit of {_MOST_ARMS} arms.")


def _with_underscores(word: str) -> str:
    flag, dot, rest = word.partition(".")
    return f"--{flag[2:].replace('-', '_')}{dot}{rest}" if flag in ("--data-args", "--model-args") else word


def unknown_key(key: object, where: object, known: Sequence[str]) -> UserError:
    return UserError(f"Unknown key {key!r} in {where}. The keys are: {', '.join(known)}.")


def _direction(monitor: str) -> Literal["min", "max"]:
    words = re.findall(r"[A-Z]?[a-z]+\d*|[A-Z]+\d*(?![a-z])", monitor)
    if not (found := {_DIRECTIONS.get(word.lower()) for word in words} - {None}):
        raise UserError(f"Is a higher {monitor!r} better? Say so with --monitor-mode=max, or else min.")
    return "min" if "min" in found else "max"  # as in dice_loss


def _checked(settings: Settings) -> Settings:
    _check_arms(settings.arms)
    if settings.group and settings.time:
        raise UserError("group and time ask for different splits. Give one of them.")
    settings.trainer = settings.trainer or {}
    settings.model_args, settings.data_args = settings.model_args or {}, settings.data_args or {}
    settings.epochs = settings.trainer.pop("max_epochs", settings.epochs)
    if not isinstance(settings.epochs, int | None):
        raise UserError(f"max_epochs is {settings.epochs!r}. Give a whole number.")
    for name in ("epochs", "batch_size", "train_size", "val_size", "image_size", "lr"):
        value = getattr(settings, name)
        if value is None and name not in ("epochs", "lr"):
            continue
        if value is None or not 0 < float(value) < math.inf:
            raise UserError(f"{name} is {value}. Give a positive number.")
        if value > _LIMITS.get(name, math.inf):
            raise UserError(f"{name} is {value:g}, over the limit of {_LIMITS[name]:g}.")
    for name in "data data_dir model label_noise optimizer lr_decay arms seeds tune_seeds".split():  # noqa: SIM905
        if getattr(settings, name) in (None, [], {}, ""):
            raise UserError(f"{name} is empty. Give it a value, or leave it out for the default.")
    if settings.only == []:
        raise UserError("only is empty, so no arm would run. Name some, or leave it out for all.")
    if settings.monitor_mode and not settings.monitor:
        raise UserError("monitor_mode needs a monitor. Name a metric with --monitor.")
    if settings.monitor and not settings.monitor_mode:
        settings.monitor_mode = _direction(settings.monitor)
    if not 0 <= settings.label_noise <= 1:
        raise UserError(f"label_noise is {settings.label_noise}. Give a share from 0 to 1, such as 0.2.")
    seeds = settings.seeds + (settings.tune_seeds if settings.tune else [])
    if len(set(seeds)) < len(seeds) or not all(0 <= seed < 2**32 for seed in seeds):
        raise UserError(f"The seeds {seeds} must all differ, also from tune_seeds, and lie in [0, 2³²).")
    for name in set(settings.only or ()) - settings.arms.keys():
        raise unknown_key(name, "--only", list(settings.arms))
    settings.arms = {name: arm for name, arm in settings.arms.items() if name in (settings.only or [name])}
    return settings


def read_default_arms() -> dict[str, Any]:
    return _preset("compare")["arms"]
