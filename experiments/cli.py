"""The `torchreg` command."""

import argparse
import io
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from . import config
from .errors import UserError
from .quiet import quietly

STUDIES = ("polynomial", "logistic", "path", "prior", "lipschitz", "certified", "compact")


def _parser() -> argparse.ArgumentParser:
    about = "Experiments that show overfitting and its cures."
    parser = argparse.ArgumentParser(prog="torchreg", allow_abbrev=False, description=about)
    command = partial(parser.add_subparsers(dest="command", required=True).add_parser, allow_abbrev=False)
    command("compare", help="compare regularizers on a model and data", add_help=False)
    predict = command("predict", help="apply a comparison's winner to new data")
    predict.add_argument("run_dir", type=_path, help="the comparison's folder")
    predict.add_argument("data", type=_path, help="a CSV file, or a folder of images")
    predict.add_argument("--out", type=_path, help="the CSV file to write; by default it is printed")
    predict.add_argument("--model", help="the import path of the model, if it is your own")
    study = command("study", help="draw one idea as a picture")
    study.add_argument("name", choices=STUDIES)
    study.add_argument("--out", type=_path, help="the output folder; by default a new one under runs/")
    study.add_argument("--data-dir", type=_path, default="data", help="for compact: Fashion-MNIST's folder")
    study.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="for compact")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    options, rest = _parser().parse_known_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # its encoding may lack a column's letters
    try:
        if options.command == "compare":
            chosen, keys = config.parse_with_keys(rest)
        else:
            _parser().parse_args(argv)  # which refuses an unknown flag
        with quietly():  # it imports torch, so it waits until the flags are known to be good
            if options.command == "compare":
                from .training.comparison import run_comparison

                run_comparison(chosen, keys)
            elif options.command == "predict":
                from .results.prediction import predict

                predict(options.run_dir, options.data, options.out, options.model)
            else:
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
