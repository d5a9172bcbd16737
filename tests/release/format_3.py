"""The runs whose state is in format-3/, as release 0.3 stored it."""

import torchreg.lightning
import torchreg.transformers
from tests import transformers_support
from tests.auto.test_callback import TRAINING, VALIDATION
from tests.auto.test_keep_best import Validated
from tests.lightning_support import trainer


def in_lightning(steps, penalty=None, **options):
    callbacks = torchreg.lightning.Regularize(penalty, keep_best=True), torchreg.lightning.Curves(None)
    (fitter := trainer(*callbacks, max_steps=steps)).fit(Validated(), TRAINING, VALIDATION, **options)
    return fitter, callbacks


def in_the_trainer(folder, steps, resume=None, **penalty):
    callbacks = (
        torchreg.transformers.Regularize(keep_best=True, **penalty),
        torchreg.transformers.Curves(None),
    )
    options = {"eval_strategy": "steps", "eval_steps": 3, "max_steps": steps, "learning_rate": 0.5}
    fitter = transformers_support.trainer(
        folder, *callbacks, model=transformers_support.Regression(), **options
    )
    fitter.train(resume)
    return fitter, callbacks


ON_OUTPUTS = {"penalty": torchreg.L1(0.01), "outputs": "net.0"}
