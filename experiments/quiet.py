"""Running the frameworks in silence, as a guest in the caller's process."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock


@contextmanager
def quietly() -> Iterator[None]:
    """The caller gets its environment, import path, threads, logging and random state back."""
    with mock.patch.dict(os.environ), ExitStack() as undo:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
        import torch
        from lightning.pytorch.utilities.seed import isolate_rng

        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.enter_context(isolate_rng(torch.cuda.is_initialized()))
        for logger in map(logging.getLogger, ("lightning", "lightning.pytorch", "lightning.fabric")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        with mock.patch.object(sys, "path", list(sys.path)), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"lightning\.")
            yield
