"""Each private part of PyTorch and Lightning that the source uses. A failure here names what moved."""

import inspect
from unittest import mock

import torch
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.nn.utils import prune

from tests.lightning_support import Task, trainer
from torchreg._core.model.wrappers import WRAPPER_CHILDREN


def test_functorch_announces_itself_and_batched_gradients_have_no_storage():
    seen = []
    torch.func.grad(lambda x: seen.append(torch._C._are_functorch_transforms_active()) or x)(torch.ones(()))
    assert seen == [True] and not torch._C._are_functorch_transforms_active()
    x = torch.ones(2, requires_grad=True)
    (y := 2 * x).register_hook(lambda gradient: seen.append(torch._C._has_storage(gradient)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [True, False] and torch._C._has_storage(x)


def test_softshrink_writes_in_place():
    x = torch.tensor([3.0, -0.5])
    torch._C._nn.softshrink(x, 1.0, out=x)
    assert x.tolist() == [2, 0]


def test_a_module_keeps_its_parts_in_these_dicts():
    layer = prune.identity(nn.Linear(1, 1), "weight")
    assert (set(layer._parameters), set(layer._buffers)) == ({"weight_orig", "bias"}, {"weight_mask"})
    assert [hook._tensor_name for hook in layer._forward_pre_hooks.values()] == ["weight"]
    assert nn.Sequential(layer)._modules == {"0": layer}
    layer.compile(backend="eager")
    assert vars(layer)["_compiled_call_impl"] is not None


def test_wrappers_keep_the_module_under_these_names():
    from lightning import Fabric
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    wrappers = torch.compile, checkpoint_wrapper, Fabric(accelerator="cpu").setup
    for wrap, name in zip(wrappers, WRAPPER_CHILDREN, strict=True):
        assert wrap(layer := nn.Linear(1, 1))._modules[name] is layer


def test_norm_layers_share_a_base():
    assert all(issubclass(cls, nn.modules.batchnorm._NormBase) for cls in (nn.BatchNorm2d, nn.InstanceNorm1d))


def test_sharding_engines_leave_these_marks(tmp_path):
    from torch.distributed.fsdp import _common_utils
    from torch.distributed.optim import ZeroRedundancyOptimizer

    assert (_common_utils.FSDP_WRAPPED_MODULE, _common_utils.FSDP_FLATTENED) == (
        "_fsdp_wrapped_module",
        "_fsdp_flattened",
    )
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        parts = nn.Linear(1, 1).parameters(), torch.optim.SGD
        assert ZeroRedundancyOptimizer(*parts, overlap_with_ddp=True, lr=0.1)._overlap_with_ddp
    finally:
        torch.distributed.destroy_process_group()


def test_a_hooked_step_is_marked_and_runs_in_this_frame():
    step = type(torch.optim.SGD(nn.Linear(1, 1).parameters())).step
    assert step.hooked
    assert step.__code__.co_qualname == "Optimizer.profile_hook_step.<locals>.wrapper"
    assert "self" in step.__code__.co_varnames + step.__code__.co_cellvars


def test_an_operators_schema_tells_writes_and_aliases():
    schema = torch.ops.aten.relu_.default._schema
    assert schema.is_mutable and schema.returns[0].alias_info and schema.arguments[0].name == "self"


def test_validation_of_a_distribution_can_be_switched_off():
    distribution = torch.distributions.Exponential(1.0)
    distribution._validate_args = False
    assert distribution.log_prob(torch.tensor(-1.0)) == 1


def test_lightning_tells_logging_steps_and_how_ddp_starts():
    class Watching(Task):
        def on_before_optimizer_step(self, optimizer):
            seen.append(self.trainer._logger_connector.should_update_logs)

    seen = []
    trainer(log_every_n_steps=3).fit(Watching())
    assert seen == [False, False, True] * 2
    assert (DDPStrategy()._start_method, DDPStrategy(start_method="spawn")._start_method) == (
        "popen",
        "spawn",
    )


def test_hooks_live_in_these_dicts():
    layer = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(layer.parameters())
    layer.register_forward_hook(print), optimizer.register_step_post_hook(print)
    assert (
        list(layer._forward_hooks.values()) == list(optimizer._optimizer_step_post_hooks.values()) == [print]
    )
    assert not optimizer._optimizer_step_pre_hooks


def test_a_tensor_tells_its_writes_and_its_memory():
    view, version = (x := torch.ones(2))[:1], x._version
    view.mul_(2)
    assert x._version > version and view.untyped_storage()._cdata == x.untyped_storage()._cdata


def test_a_compiled_function_keeps_the_original():
    assert torch.compile(inspect.isclass, backend="eager")._torchdynamo_orig_callable is not None
    assert issubclass(torch._dynamo.exc.Unsupported, torch._dynamo.exc.TorchDynamoException)


def test_a_loader_s_iterators_share_a_base():
    assert isinstance(
        iter(torch.utils.data.DataLoader(range(4))), torch.utils.data.dataloader._BaseDataLoaderIter
    )


def test_a_module_lists_the_buffers_that_it_does_not_store():
    (layer := nn.BatchNorm1d(1)).register_buffer("cache", torch.ones(1), persistent=False)
    assert layer._non_persistent_buffers_set == {"cache"}


def test_lightning_s_validation_loop_keeps_its_state_under_these_names():
    class Watching(Task):
        def validation_step(self, batch, index):
            self.log("score", 1.0, batch_size=1)
            loop, logs = self.trainer.fit_loop.epoch_loop.val_loop, self.trainer._logger_connector
            assert logs._callback_metrics is logs.callback_metrics
            assert logs._logged_metrics is logs.logged_metrics
            seen.append((loop._max_batches, loop._last_val_dl_reload_epoch, loop._trainer_fn, loop._stage))
            assert [result.meta.name for result in loop._results.values()] == ["score"]

        def val_dataloader(self):
            return torch.utils.data.DataLoader(range(3))

    seen, fitter = [], trainer(limit_val_batches=2, num_sanity_val_steps=0, val_check_interval=1)
    fitter.fit(Watching())
    assert seen[0] == ([2], 0, "fit", "validate")
    stored = fitter._checkpoint_connector.dump_checkpoint(True)
    assert "state_dict" in stored and "optimizer_states" not in stored


def test_trainers_prepare_data_under_these_names():
    import transformers

    assert trainer().fit_loop.epoch_loop.val_loop._data_source.name == "val_dataloader"
    assert (
        callable(Task._on_before_batch_transfer)
        and trainer().fit_loop.epoch_loop.val_loop._combined_loader is None
    )
    assert CombinedLoader([[1]], "max_size")._mode == "max_size"
    for name in ("_prepare_inputs", "_get_num_items_in_batch", "_get_output_dir"):
        assert callable(getattr(transformers.Trainer, name))


def test_autograd_tells_whether_it_is_running():
    seen, x = [torch._C._current_graph_task_id()], torch.ones((), requires_grad=True)
    x.register_hook(lambda _: seen.append(torch._C._current_graph_task_id()))
    x.backward()
    assert seen[0] == -1 != seen[1]


def test_lightning_s_callbacks_keep_their_parts_under_these_names():
    from lightning.pytorch import callbacks

    assert (
        callbacks.WeightAveraging()._average_model
        is callbacks.StochasticWeightAveraging(0.1)._average_model
        is None
    )
    assert callbacks.ModelPruning(
        "l1_unstructured", [pair := (nn.Linear(1, 1), "weight")]
    )._parameters_to_prune == [pair]


def test_loaders_of_accelerate_and_fabric_keep_the_real_one_and_its_device():
    from accelerate.data_loader import prepare_data_loader
    from lightning import Fabric

    loader = torch.utils.data.DataLoader(range(4))
    prepared = prepare_data_loader(loader, torch.device("cpu"), 1, 0, put_on_device=True)
    assert vars(prepared)["base_dataloader"].dataset is loader.dataset and prepared.device.type == "cpu"
    wrapped = Fabric(accelerator="cpu").setup_dataloaders(loader)
    assert vars(wrapped)["_dataloader"].dataset is loader.dataset and wrapped._device.type == "cpu"


def test_what_probes_and_copies_read_of_pytorch():
    from torch.utils._pytree import tree_map_only
    from torch.utils.checkpoint import checkpoint

    x = torch.ones(2, requires_grad=True)
    assert checkpoint(torch.sin, x, use_reentrant=True).grad_fn.name() == "CheckpointFunctionBackward"
    assert (
        x.untyped_storage()._cdata
        == x.data[1:].untyped_storage()._cdata
        != x.clone().untyped_storage()._cdata
    )
    assert tree_map_only(int, str, [1, {"a": 2.0}]) == ["1", {"a": 2.0}]
    assert isinstance(nn.SyncBatchNorm(1), nn.modules.batchnorm._BatchNorm)
    assert nn.BatchNorm1d(1).state_dict()._metadata[""]["version"] == 2
    assert {"_backward_hooks", "_forward_hooks"} <= vars(nn.Module()).keys()


def test_what_the_callbacks_read_of_accelerate_and_the_trainer(tmp_path):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    from tests import transformers_support

    fitter = transformers_support.trainer(tmp_path)
    fitter.args._n_gpu = 2
    assert fitter.args.n_gpu == 2
    fitter._hp_search_setup(trial := {"learning_rate": 0.1})
    assert fitter._trial is trial
    fitter.args._n_gpu = 0
    with (
        mock.patch.object(fitter, "get_batch_samples", wraps=fitter.get_batch_samples) as sampling,
        mock.patch.object(fitter, "_run_epoch", wraps=fitter._run_epoch) as epochs,
        mock.patch.object(fitter, "_evaluate", return_value={}) as evaluation,
    ):
        fitter.args.eval_on_start = True
        fitter.train()
    assert sampling.call_count >= fitter.state.global_step > 0 and epochs.called and evaluation.called
    AcceleratorState._reset_state(True)
    layer = Accelerator(mixed_precision="bf16", cpu=True).prepare_model(nn.Linear(1, 1))
    AcceleratorState._reset_state(True)
    assert (
        layer(torch.ones(1)).dtype == torch.float32 and layer._original_forward.__func__ is nn.Linear.forward
    )
