"""Where release 0.1 kept the classes that a pickled penalty names, such as one in saved hyperparameters."""

import sys

from ._model import selection
from ._penalties import base
from ._terms import memory

sys.modules.update({"torchreg._selection": selection, "torchreg._penalty": base, "torchreg._memory": memory})
