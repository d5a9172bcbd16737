"""The `torchreg` command."""

import argparse
import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from . import config
from .errors import UserError

STUDIES = ("polynomial", "logistic", "path", "prior", "lipschitz", "certified", "compact")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="torchreg", allow_abbrev=False, description="Experiments that show overfitting and its cures."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "compare", help="compare regularizers on a model and data", add_help=False, allow_abbrev=False
    )
    predict = commands.add_parser(
        "predict", help="apply a comparison's winner to new data", allow_abbrev=False
    )
    predict.add_argument("run_dir", type=_path, help="the comparison's folder")
    predict.add_argument("data", type=_path, help="a CSV file, or a folder of images")
    predict.add_argument("--out", type=_path, help="the CSV file to write; by default it is printed")
    predict.add_argument("--model", help="the import path of the model, if it is your own")
    study = commands.add_parser("study", help="draw one idea as a picture", allow_abbrev=False)
    study.add_argument("name", choices=STUDIES)
    study.add_argument("--out", type=Path, help="the output folder; by default a new one under runs/")
    study.add_argument(
        "--data-dir", type=Path, default="data", help="for compact: where Fashion-MNIST is kept"
    )
    study.add_argument(
        "--device", choices=("cpu", "cuda"), default="cpu", help="for compact: where it trains"
    )
    options, rest = parser.parse_known_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # its encoding may lack a column's letters
    try:
        # These import torch, so they wait until the flags are known to be good.
        if options.command == "compare":
            chosen, keys = config.parse_with_keys(rest)
            _quieten_frameworks()
            from .training.comparison import run_comparison

            run_comparison(chosen, keys)
        elif options.command == "predict":
            parser.parse_args(argv)
            _quieten_frameworks()
            from .results import prediction

            prediction.predict(options.run_dir, options.data, options.out, options.model)
        else:
            parser.parse_args(argv)
            _quieten_frameworks()
            from .studies import run_study

            run_study(options.name, options.out, options.data_dir, options.device)
    except (UserError, OSError) as error:
        print(f"torchreg: {' '.join(str(error).split())}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        way_on = " The same command continues from the finished runs." if options.command == "compare" else ""
        print(f"Interrupted.{way_on}", file=sys.stderr)
        sys.exit(130)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _quieten_frameworks() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    import lightning  # noqa: F401  # it sets its own log level on import

    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"lightning\.")
