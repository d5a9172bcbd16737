"""Two gloo processes on loopback, and a model for them to share."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.support import mlp

HAS_CUDA = torch.cuda.is_available()


def start(dtype=torch.float64):
    """Odd widths, so that the shards are uneven, and one of them is empty."""
    torch.manual_seed(0)
    layers = (
        nn.Unflatten(1, (2, 3)),
        nn.Conv1d(2, 3, 2, padding=1),
        nn.Flatten(),
        *mlp(12, 21, 19, 1),
        nn.Linear(1, 3),
    )
    return nn.Sequential(*layers).to(dtype)


def wrap(engine, model):
    if engine == "fsdp":
        for module in (*model[1:6:2], model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    return nn.parallel.DistributedDataParallel(model) if engine in ("ddp", "zero") else model


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()


def optimizer_for(engine, model, kind, **options):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    if engine == "zero":
        return ZeroRedundancyOptimizer(model.parameters(), kind, **options)
    return kind(model.parameters(), **options)


def _rank(rank, work, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    torch.save(work(rank), folder / f"{rank}.pt")
    dist.barrier()
    os._exit(0)  # gloo's threads can abort an orderly shutdown


def on_two_ranks(work, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        # A fork need not import everything again, but CUDA does not survive one.
        method = "spawn" if HAS_CUDA else "fork"
        torch.multiprocessing.start_processes(_rank, (work, folder), nprocs=2, start_method=method)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]
