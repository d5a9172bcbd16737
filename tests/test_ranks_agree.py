"""Two ranks that see different data keep equal weights."""

import pytest
import torch
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import torchreg
from tests.auto.ridge import attached, batches, data, loss, network
from tests.auto.test_probes import Checkpointed
from tests.hooks.ranks import on_two_ranks, start, whole, wrap
from tests.support import assert_values, data_loss, mlp, train
from torchreg import L2, attach


def replicas(rank, hook, epochs=1):
    model = nn.parallel.DistributedDataParallel(network())
    handle = hook(model, optimizer := optim.Adam(model.parameters(), 0.01))
    return trained(model, optimizer, handle, rank, epochs)


def trained(model, optimizer, handle, rank, epochs=1):
    for batch in batches(data(480 if epochs == 1 else 32, 10 + rank), 16) * epochs:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    return [p.detach() for p in model.parameters()], handle.strength


class MeasuringAtOnce(torchreg.schedules.Budget):
    def start(self, context):
        context.omega()
        return super().start(context)


def attached_before_ddp(rank):
    model = nn.Sequential(nn.BatchNorm1d(40), network()).to(next(network().parameters()).dtype)
    optimizer, penalty = (
        optim.Adam(model.parameters(), 0.01),
        torchreg.Lipschitz(input_shape=(40,), target=0.01),
    )
    handle = attach(penalty, model, optimizer, schedule=MeasuringAtOnce(1.0))
    return trained(nn.parallel.DistributedDataParallel(model), optimizer, handle, rank)


def certified(replicated, rows):
    torch.manual_seed(0)
    model, x, y = mlp(), torch.randn(8, 6).double(), torch.randint(3, (8,))
    runner = nn.parallel.DistributedDataParallel(model) if replicated else model
    torchreg.CertifiedLoss(0.5)(runner, x[rows], y[rows]).backward()
    return [p.grad for p in model.parameters()]


def keep_some_zeros(model, optimizer):
    model.module[0].weight.data[:, :5] = 0
    return torchreg.keep_zeros(model, optimizer)


def probes(engine):
    """Both ranks read the same batches, so sharding must change nothing."""
    model = wrap(engine, start())
    handle = torchreg.regularize(model, optimizer := optim.Adam(model.parameters(), 0.01), [7, 8], data_loss)
    train(model, optimizer, 9)
    state = handle.state_dict()["controller"]
    return state["history"], state["terms"], [whole(p) for p in model.parameters()]


def partial_gradient(mode):
    mesh = init_device_mesh("cpu", (2,))
    weight = nn.Parameter(DTensor.from_local(torch.ones(2, 2), mesh, [Replicate()]))
    weight.grad = DTensor.from_local(torch.zeros(2, 2), mesh, [Partial()])
    attach(L2(0.5), weight, optimizer := optim.SGD([weight], 0.1), mode=mode)
    optimizer.step()
    return whole(weight)


def tensor_parallel(parallel):
    torch.manual_seed(0)
    model = mlp(6, 20, 18, 3)
    if parallel:
        parallelize_module(
            model, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()}
        )
    optimizer = optim.SGD(model.parameters(), 0.1, foreach=False)
    attach(
        torchreg.GroupLasso(0.01) + L2(0.1, biases=True) + torchreg.SpectralNorm(0.1),
        model,
        optimizer,
        mode="proximal",
    )
    train(model, optimizer, 3)
    return [whole(p) for p in model.parameters()]


def post_local_sgd():
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    weight = nn.Parameter(torch.ones(1))
    optimizer = PostLocalSGDOptimizer(optim.SGD([weight], 0.1), PeriodicModelAverager(2))
    attach(torchreg.L1(0.5), weight, optimizer, mode="proximal")
    optimizer.step()
    return weight.detach()


def kept_and_drawn(rank):
    model, validation = (
        nn.parallel.DistributedDataParallel(network()),
        batches(data(64 + 32 * rank, rank), 32),
    )
    optimizer = optim.Adam(model.parameters(), 0.05)
    handle = torchreg.regularize(model, optimizer, validation, loss, keep_best=True)
    curves = torchreg.Curves(model, loss, train=validation, validation=validation)
    trained(model, optimizer, handle, rank)
    handle.load_best()
    return model.module.state_dict(), curves.log(0)["validation"]


def checkpointed_with_a_static_graph(rank):
    torch.manual_seed(0)
    model = Checkpointed(nn.Linear(40, 8), nn.Linear(8, 8), nn.Linear(8, 1))
    model = nn.parallel.DistributedDataParallel(model, static_graph=True)
    optimizer = optim.SGD(model.parameters(), 0.01)
    return trained(model, optimizer, attached(model, optimizer, every=2), rank)


def with_activity(replicated, rows):
    torch.manual_seed(0)
    model, x = mlp(), torch.randn(8, 6).double()
    runner = nn.parallel.DistributedDataParallel(model) if replicated else model
    term = torchreg.Activity(torchreg.L1(), runner, "1")
    (runner(x[rows]).mean() + term()).backward()
    return [p.grad for p in model.parameters()]


def sharded_refuses_keep_best():
    model = wrap("fsdp", start())
    with pytest.raises(ValueError, match="sharded model"):
        torchreg.regularize(model, optim.SGD(model.parameters()), [7], data_loss, keep_best=True)


def work(rank):
    sharded_refuses_keep_best()
    validation = batches(data(64 + 32 * rank, rank), 32)
    lipschitz = torchreg.Lipschitz(0.1, input_shape=(40,), target=0.01)
    return {
        "auto": replicas(rank, lambda *args: attached(*args, L2(), "decoupled", validation, every=2), 130),
        "lipschitz": replicas(rank, lambda *args: attach(lipschitz, *args)),
        "budget": replicas(
            rank, lambda *args: attach(lipschitz, *args, schedule=torchreg.schedules.Budget(1.0))
        ),
        "channels": replicas(
            rank, lambda *args: attach(torchreg.ChannelLasso(0.1, input_shape=(40,)), *args, mode="proximal")
        ),
        "certified": certified(True, slice(rank, None, 2)),
        "early": attached_before_ddp(rank),
        "zeros": replicas(rank, keep_some_zeros),
        "sharded probes": probes("fsdp"),
        "partial": [partial_gradient(mode) for mode in ("gradient", "decoupled")],
        "tensor parallel": tensor_parallel(True),
        "post-local": post_local_sgd(),
        "best": kept_and_drawn(rank),
        "static": checkpointed_with_a_static_graph(rank),
        "activity": with_activity(True, slice(rank, None, 2)),
    }


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_two_ranks(work, tmp_path_factory.mktemp("ranks"))


def test_on_two_ranks(ranks):
    """One test, so that the processes start once."""
    first, second = ranks
    for name in ("auto", "lipschitz", "budget", "channels", "early"):
        assert_close(first[name], second[name], atol=0, rtol=0)
        assert first[name][1] > 0, name
    assert_close(first["zeros"], second["zeros"], atol=0, rtol=0)
    assert (first["zeros"][0][0] == 0).sum() == 24 * 5
    assert_close(first["sharded probes"], probes(None), atol=1e-6, rtol=1e-6)
    assert_values(torch.stack(first["partial"] + second["partial"]), 0.9)
    assert_close(first["certified"], certified(False, slice(None)))
    assert_close(first["tensor parallel"], tensor_parallel(False))
    assert_values(first["post-local"], 0.95)


def test_the_ranks_keep_the_same_best_weights_and_draw_the_loss_of_all_examples(ranks):
    first, second = (each["best"] for each in ranks)
    assert_close(first, second, atol=0, rtol=0)
    (model := network().eval()).load_state_dict(first[0])
    everything = [torch.cat(parts) for parts in zip(data(64, 0), data(96, 1), strict=True)]
    assert first[1] == pytest.approx(loss(model, everything).item())


def test_a_static_graph_with_reentrant_checkpoints(ranks):
    assert_close(ranks[0]["static"], ranks[1]["static"], atol=0, rtol=0)


def test_activity_under_ddp(ranks):
    assert_close(ranks[0]["activity"], with_activity(False, slice(None)))
