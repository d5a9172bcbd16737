"""Two gloo processes on loopback end at the weights of one process."""

from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import torchreg
from tests.hooks.ranks import on_two_ranks, optimizer_for, start, whole, wrap
from tests.support import assert_values, batch, parameter, saved_and_loaded
from torchreg import L1, L2, GroupLasso, SpectralNorm, attach, constrain
from torchreg.schedules import Budget, TargetSparsity


def hook(penalty, **options):
    return lambda model, optimizer: attach(
        penalty(), model, optimizer, **{k: v() if k == "schedule" else v for k, v in options.items()}
    )


def ball(penalty, per):
    return lambda model, optimizer: constrain(penalty(), model, optimizer, bound=0.8, per=per)


SHARD_BY_SHARD = {
    **{
        f"elastic net, {m}": hook(partial(torchreg.ElasticNet, 0.01), mode=m)
        for m in ("gradient", "decoupled", "proximal")
    },
    "mcp": hook(partial(torchreg.MCP, 0.01, threshold=0.1), mode="proximal"),
    "l2sp": hook(lambda: torchreg.L2SP(0.1, reference={k: 2 * v for k, v in start().state_dict().items()})),
    "prior": hook(lambda: torchreg.Prior(0.1, distribution=torch.distributions.Cauchy(0.0, 1.0))),
}
HOOKS = SHARD_BY_SHARD | {
    "spectral": hook(partial(SpectralNorm, 0.1)),
    "sum, decoupled": hook(
        lambda: SpectralNorm(0.1) + torchreg.Orthogonal(0.1) + torchreg.Nuclear(0.1), mode="decoupled"
    ),
    "groups": hook(partial(GroupLasso, 0.01, by="input"), mode="proximal"),
    "budget": hook(partial(L2, 0.01), schedule=partial(Budget, 5)),
    "sparsity": hook(L1, mode="proximal", schedule=partial(TargetSparsity, 0.5)),
    **{
        f"{p.__name__} ball, {per}": ball(p, per)
        for p in (L1, L2, GroupLasso)
        for per in ("model", "layer", "unit")
    },
    "spectral ball": ball(SpectralNorm, "layer"),
    "loss term": None,
}
RUN_THE_MODEL = {
    "sized": hook(partial(SpectralNorm, 0.1, input_shape=(6,))),
    "lipschitz": hook(partial(torchreg.Lipschitz, 0.1, input_shape=(6,), target=0.01)),
}
CASES = [(engine, name) for engine in ("ddp", "zero", "fsdp") for name in HOOKS] + [
    ("ddp", n) for n in RUN_THE_MODEL
]


def run(engine, name, rows=slice(None)):
    model, build = wrap(engine, start()), (HOOKS | RUN_THE_MODEL)[name]
    optimizer = optimizer_for(engine, model, optim.Adam, lr=0.01)
    handle, term = build and build(model, optimizer), L1(0.01) + SpectralNorm(0.1) + GroupLasso(0.01)
    for step in range(4):
        x, y = batch(step, torch.ones((), dtype=torch.float64))
        optimizer.zero_grad()
        (nn.functional.mse_loss(model(x[rows]), y[rows]) + (0 if handle else term(model))).backward()
        optimizer.step()
    measured = [handle.strength if handle else 0, torchreg.sparsity(model), L2()(model).item()]
    return [whole(p) for p in model.parameters()], measured


def the_step():
    model = nn.Linear(1, 1, bias=False)
    model.weight, model.unused = parameter([[1.0]]), parameter([[1.0]])
    replica = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    attach(L2(0.25), replica, optimizer := optim.SGD(replica.parameters(), 0.1))
    replica(torch.zeros(1, 1, dtype=torch.float64)).sum().backward()
    optimizer.step()
    return torch.cat(list(model.parameters()))


def split_norm():
    layer = nn.Linear(1, 2, bias=False)
    layer.weight.data = torch.tensor([[3.0], [4.0]])
    fully_shard(layer, mesh=init_device_mesh("cpu", (2,)))
    constrain(L2(), layer, optim.SGD(layer.parameters()), bound=1)
    return whole(layer.weight)


def messages():
    from torch.distributed.tensor.debug import CommDebugMode

    counts = {}
    for name in [*SHARD_BY_SHARD, "spectral"]:
        model = wrap("fsdp", start())
        HOOKS[name](model, optimizer := optim.Adam(model.parameters()))
        with CommDebugMode() as mode:
            optimizer.step()
        counts[name] = mode.get_total_counts()
    return counts


def half_precision_resumed(engine):
    model = wrap(engine, start(torch.bfloat16))
    optimizer, state = optim.SGD(model.parameters(), 1e-3), None
    for _ in range(2):
        with attach(L1(0.1), model, optimizer, mode="proximal") as handle:
            if state:
                handle.load_state_dict(state)
            for _ in range(20):
                optimizer.step()
            state = saved_and_loaded(handle.state_dict())
    return [whole(p) for p in model.parameters()]


def refusals():
    from torch.distributed.fsdp import FullyShardedDataParallel

    model, stale = start(), []
    optimizer = optim.SGD(model.parameters())
    wrap("fsdp", model)
    attempts = [partial(attach, L2(), model, optimizer)]
    attempts += [partial(build, model, optim.SGD(model.parameters())) for build in RUN_THE_MODEL.values()]
    attempts += [partial(L2(), FullyShardedDataParallel(start(), device_id=torch.device("cpu")))]
    for attempt in attempts:
        with pytest.raises(ValueError) as error:
            attempt()
        stale.append(str(error.value))
    return stale


def work(rank):
    results = {case: run(*case, slice(rank, None, 2)) for case in CASES}
    results |= {check.__name__: check() for check in (the_step, split_norm, messages, refusals)}
    return results | {f"half, {engine}": half_precision_resumed(engine) for engine in ("ddp", "fsdp")}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_two_ranks(work, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(("engine", "name"), CASES)
def test_two_ranks_equal_one_process(ranks, engine, name):
    assert_close(ranks[0][engine, name], ranks[1][engine, name], atol=0, rtol=0)
    assert_close(ranks[0][engine, name], run(None, name), atol=1e-7, rtol=1e-7)


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_half_precision_residuals_are_saved_whole(ranks, engine):
    assert_close(ranks[1][f"half, {engine}"], half_precision_resumed(None), atol=0, rtol=0)


def test_the_step_is_not_scaled_by_replicas_and_reaches_an_unused_weight(ranks):
    for results in ranks:
        assert_values(results["the_step"], 0.95)


def test_shards_do_not_hide_a_norm(ranks):
    assert_values(ranks[1]["split_norm"], [[0.6], [0.8]])


def test_elementwise_penalties_send_no_messages(ranks):
    assert [name for name, count in ranks[0]["messages"].items() if count] == ["spectral"]


def test_refusals(ranks):
    expected = ["after sharding", "disturb its sharding", "disturb its sharding", "FSDP1"]
    assert [part in message for part, message in zip(expected, ranks[0]["refusals"], strict=True)] == [
        True
    ] * 4
