"""A comparison's settings, from presets, a YAML file and flags. No torch is imported, so --help is quick."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NoReturn

import yaml
from jsonargparse import ArgumentError, ArgumentParser

from .errors import UserError

TORCHVISION_DATA = {"fashion-mnist": "FashionMNIST", "mnist": "MNIST", "cifar10": "CIFAR10"}
_PRESETS = Path(__file__).parent / "presets"
_MOST_CONFIG_BYTES = 1 << 20


def _flag(help: str) -> Any:
    return field(metadata={"help": help})


@dataclass
class Settings:
    out: str | None = _flag("The output folder; by default one under runs/ that is named after the settings.")
    data: str = _flag(
        "digits, diabetes, fashion-mnist, mnist, cifar10, a folder of images by class, "
        "or the import path of a LightningDataModule."
    )
    data_dir: str = _flag("Where torchvision's data sets are read from or downloaded to.")
    data_args: dict[str, Any] = _flag("Arguments of your LightningDataModule, as in --data-args.root=x.")
    task: Literal["classification", "regression"] | None = _flag("By default, float targets mean regression.")
    train_size: int | None = _flag(
        "Training examples: 300 for digits, 2000 for torchvision's sets, else all."
    )
    val_size: int | None = _flag(
        "Validation examples: 300 for digits, 2000 for torchvision's sets, else 15%%."
    )
    label_noise: float = _flag("The share of training labels to flip; 0.2 for digits.")
    image_size: int | None = _flag("Resizes images to this side; 32 for a folder.")
    model: str = _flag("mlp, cnn, a torchvision classifier's name, or the import path of an nn.Module.")
    model_args: dict[str, Any] = _flag("Arguments of the model, as in --model-args.width=256.")
    epochs: int = _flag("Epochs per run; 100 for digits.")
    batch_size: int | None = _flag("Examples per step, over all devices: 64, or your DataModule's.")
    optimizer: Literal["adam", "sgd"] = _flag("Adam, or SGD with momentum 0.9.")
    lr: float = _flag("The learning rate; 0.002 for torchvision's sets.")
    lr_decay: Literal["none", "cosine"] = _flag("How it falls; cosine for torchvision's sets.")
    seeds: list[int] = _flag("Each arm runs once per seed, as in --seeds=[0,1,2].")
    arms: dict[str, Any] = _flag("Names mapped to penalty, mode, schedule, precondition, or bound and per.")
    only: list[str] | None = _flag("Runs just these arms, as in --only=[none,l2].")
    tune: bool = _flag("First searches each arm's strength on validation data.")
    tune_seeds: list[int] = _flag("The seeds of that search.")
    trainer: dict[str, Any] = _flag("Options of Lightning's Trainer, as in --trainer.accelerator=gpu.")

    def identity(self) -> dict[str, Any]:
        """Everything that decides the results."""
        return {key: value for key, value in asdict(self).items() if key not in ("out", "data_dir", "only")}


class Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(message.removeprefix("Validation failed: "))


def _parser() -> Parser:
    parser = Parser(
        prog="torchreg compare",
        description="Trains one model with and without each regularizer, and compares them.",
        print_config=None,
        exit_on_error=False,
    )
    parser.add_argument("--config", type=str | None, help="A YAML file with any of these settings.")
    defaults: dict[str, Any] = read_yaml(_PRESETS / "compare.yaml") | {"arms": {}}
    for item in fields(Settings):
        names = dict.fromkeys([f"--{item.name.replace('_', '-')}", f"--{item.name}"])
        kind: dict[str, Any] = {"action": "store_true"} if item.type is bool else {"type": item.type}
        parser.add_argument(*names, default=defaults.get(item.name), help=item.metadata["help"], **kind)
    return parser


def parse(argv: Sequence[str]) -> Settings:
    parser, arguments = _parser(), [_with_underscores(word) for word in argv]
    config = parser.parse_args(arguments).config
    own = read_yaml(Path(config).expanduser()) if config else {}
    own = {str(key).replace("-", "_"): value for key, value in own.items()}
    for key in own.keys() - {item.name for item in fields(Settings)}:
        raise unknown_key(key, config, [item.name for item in fields(Settings)])

    def over(presets: dict[str, Any]) -> Settings:
        try:
            layers = parser.parse_object(read_yaml(_PRESETS / "compare.yaml") | presets | own)
        except (UserError, ArgumentError) as error:
            raise UserError(f"In {config}: {error}") from None
        values = parser.parse_args(arguments, namespace=layers).as_dict()
        return Settings(**{item.name: values[item.name] for item in fields(Settings)})

    data = over({}).data
    preset = "torchvision" if data in TORCHVISION_DATA else "digits" if data == "digits" else None
    return _checked(over(read_yaml(_PRESETS / f"{preset}.yaml") if preset else {}))


def _with_underscores(word: str) -> str:
    flag, dot, rest = word.partition(".")
    return f"--{flag[2:].replace('-', '_')}{dot}{rest}" if flag in ("--data-args", "--model-args") else word


def unknown_key(key: object, where: object, known: Sequence[str]) -> UserError:
    return UserError(f"Unknown key {key!r} in {where}. The keys are: {', '.join(known)}.")


def _checked(settings: Settings) -> Settings:
    settings.epochs = settings.trainer.pop("max_epochs", settings.epochs)
    for name in ("epochs", "batch_size", "train_size", "val_size", "image_size", "lr"):
        value = getattr(settings, name)
        if (value is None and name in ("epochs", "lr")) or (
            value is not None and not 0 < float(value) < math.inf
        ):
            raise UserError(f"{name} is {value}. Give a positive number.")
    for name in (
        "data",
        "data_dir",
        "model",
        "label_noise",
        "optimizer",
        "lr_decay",
        "arms",
        "seeds",
        "tune_seeds",
    ):
        if getattr(settings, name) in (None, [], {}, ""):
            raise UserError(f"{name} is empty. Give it a value, or leave it out for the default.")
    if not 0 <= settings.label_noise <= 1:
        raise UserError(f"label_noise is {settings.label_noise}. Give a share from 0 to 1, such as 0.2.")
    seeds = settings.seeds + (settings.tune_seeds if settings.tune else [])
    if len(set(seeds)) < len(seeds) or not all(0 <= seed < 2**32 for seed in seeds):
        raise UserError(
            f"The seeds {seeds} must all differ, also from tune_seeds, and lie from 0 to 2³² − 1."
        )
    for name in set(settings.only or ()) - settings.arms.keys():
        raise unknown_key(name, "--only", list(settings.arms))
    settings.arms = {
        name: arm for name, arm in settings.arms.items() if not settings.only or name in settings.only
    }
    return settings


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """Plain YAML keeps the last of two equal keys, which would drop an arm in silence."""
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {key.value!r} appears twice", problem_mark=key.start_mark
                )
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MOST_CONFIG_BYTES:
            raise UserError(f"{path} is over 1 MB, which is too large for a file of settings.")
        with path.open("rb") as file:
            content = yaml.load(file, _Loader)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML in UTF-8: {error}") from None
    if not isinstance(content, dict | None):
        raise UserError(f"{path} must hold settings as `key: value` lines.")
    return content or {}


def read_default_arms() -> dict[str, Any]:
    return read_yaml(_PRESETS / "compare.yaml")["arms"]
