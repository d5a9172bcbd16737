"""One of each object that users pickle. format-2/objects.pickle has them as release 0.2 made them."""

import torch

import torchreg
import torchreg.lightning
import torchreg.transformers
from tests.support import mlp, train
from torchreg.schedules import Auto, Budget, Cosine, Linear, TargetSparsity


def model():
    torch.manual_seed(0)
    return mlp(8, 8, 4)


def penalties():
    return [
        torchreg.L1(0.1, include="0.*") + 2 * torchreg.L2(0.2, biases=True),
        torchreg.ElasticNet(0.3, l1_ratio=0.2),
        torchreg.L2SP(0.1, reference={name: 0.5 * w for name, w in model().state_dict().items()}),
        torchreg.MCP(threshold=0.1),
        torchreg.Box(low=0.0),
        torchreg.GroupLasso(by="input", groups=[[0, 1]]),
        torchreg.ChannelLasso(input_shape=(8,)),
        torchreg.NMSparsity(),
        torchreg.Nuclear(),
        torchreg.Orthogonal(),
        torchreg.SpectralNorm(every=2),
        torchreg.Lipschitz(input_shape=(8,), target=0.1),
        torchreg.Prior(distribution=torch.distributions.Laplace(0.0, 1.0)),
    ]


def others():
    optimizer = torch.optim.SGD((network := mlp()).parameters(), 0.1)
    handle = torchreg.attach(torchreg.L2(0.1), network, optimizer, schedule=Budget(1.0))
    train(network, optimizer, 3)
    return {
        "handle": handle,
        "printed": [
            torchreg.LoRANorm(0.1),
            torchreg.GradientPenalty(target=1.0),
            torchreg.CertifiedLoss(0.5),
            torchreg.summary(model()),
            Linear(0, 1, steps=5),
            Cosine(0, 1, steps=5),
            Budget(2.0),
            TargetSparsity(0.5, steps=10),
            Auto(every=3),
        ],
        "lightning": [torchreg.lightning.Regularize(), torchreg.lightning.Constrain(torchreg.L2(), bound=1)],
        "transformers": torchreg.transformers.Regularize(torchreg.L1(), schedule=Auto()),
    }
