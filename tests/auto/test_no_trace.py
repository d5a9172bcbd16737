"""With λ at 0, a run with probes, checks and curves equals a run without them, bit for bit."""

from queue import Queue
from types import SimpleNamespace

import accelerate
import numpy
import pytest
import timm
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning import Fabric
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn, optim
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import SumMetric

import torchreg
from tests import transformers_support
from tests.auto.ridge import VAL, data, fit, loss, network, regularized
from tests.auto.test_callback import TRAINING, VALIDATION, Task
from tests.lightning_support import trainer
from torchreg._core.model.helpers import helpers_of
from torchreg.lightning import Curves, Regularize


def loaders(seed, size):
    generator = torch.Generator().manual_seed(seed)
    return [
        DataLoader(TensorDataset(*data(count, seed)), size, shuffle=True, generator=generator, drop_last=True)
        for count in (84, size)
    ]


def plain_loop(is_watched, seed, size, accumulated, folder, accelerator=None):
    optimizer, (train, validation) = optim.Adam((model := network()).parameters()), loaders(seed, size)
    if accelerator:
        model, optimizer, train, validation = accelerator.prepare(model, optimizer, train, validation)
    if is_watched:
        torchreg.regularize(model, optimizer, validation, loss, keep_best=True)
        curves = torchreg.Curves(model, loss, train=train, validation=validation)
    for epoch in range(2):
        for index, batch in enumerate(train):
            if accelerator:
                with accelerator.accumulate(model):
                    accelerator.backward(loss(model, batch))
                    optimizer.step(), optimizer.zero_grad()
            else:
                loss(model, batch).backward()
                if index % accumulated == 0:
                    optimizer.step(), optimizer.zero_grad()
            if is_watched and index == 2:
                curves.log(epoch)
    return model.state_dict()


def with_accelerate(is_watched, seed, size, accumulated, folder):
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=accumulated)
    return plain_loop(is_watched, seed, size, accumulated, folder, accelerator)


def with_lightning(is_watched, seed, size, accumulated, folder):
    callbacks = [Regularize(keep_best=True, verbose=False), Curves(None, verbose=False)] * is_watched
    last = {}
    keep = LambdaCallback(
        on_train_end=lambda _, m: last.update({k: v.clone() for k, v in m.state_dict().items()})
    )
    fitter = trainer(*callbacks, keep, max_steps=-1, max_epochs=2, accumulate_grad_batches=accumulated)
    fitter.fit(Task(), *loaders(seed, size))
    return last


def with_the_trainer(is_watched, seed, size, accumulated, folder):
    callbacks = [torchreg.transformers.Regularize(), torchreg.transformers.Curves(None)] * is_watched
    options = {"seed": seed, "gradient_accumulation_steps": accumulated, "per_device_eval_batch_size": size}
    fitter = transformers_support.trainer(folder, *callbacks, save_strategy="no", max_steps=7, **options)
    fitter.train()
    return fitter.model.state_dict()


@pytest.mark.parametrize("run", [plain_loop, with_accelerate, with_lightning, with_the_trainer])
@settings(max_examples=3)
@given(seed=st.integers(0, 99), size=st.integers(6, 20), accumulated=st.integers(1, 4))
def test_training_is_the_same(run, seed, size, accumulated, tmp_path):
    ends = [[run(is_watched, seed, size, accumulated, tmp_path), torch.rand(())] for is_watched in (0, 1)]
    assert_close(*ends, atol=0, rtol=0)


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 30}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=3, **sizes))


IDS = torch.arange(32).view(4, 8) % 30


def llama_steps(model, loss, validation=(IDS,), steps=2):
    optimizer = optim.SGD([p for p in model.parameters() if p.requires_grad])
    torchreg.regularize(model, optimizer, list(validation), loss)
    for _ in range(steps):
        loss(model, IDS).backward()
        optimizer.step()


def test_lazy_hooks_of_transformers_are_installed_once():
    llama_steps(model := llama(), lambda m, ids: m(ids, output_hidden_states=True).hidden_states[-1].std())
    assert len(model(IDS, output_hidden_states=True).hidden_states) == 4


def test_a_probe_saves_no_more_than_a_step_with_checkpointing():
    def counted(model, ids):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            value = model(ids, labels=ids, use_cache=False).loss
        saved.append((model.training, sum(sizes)))
        return value

    saved, model = [], llama().train()
    model.gradient_checkpointing_enable()
    llama_steps(model, counted, [IDS.repeat(8, 1)])
    first_step = [is_training for is_training, _ in saved].index(True)
    assert 0 < max(size for _, size in saved[first_step + 1 :]) <= 1.1 * saved[first_step][1]


def test_frozen_weights_are_not_copied():
    (model := llama().requires_grad_(False)).model.layers[-1].requires_grad_()
    frozen = model.model.layers[0].mlp.up_proj.weight
    with torch.profiler.profile(record_shapes=True) as profile:
        llama_steps(model, lambda m, ids: m(ids, labels=ids).loss, steps=1)
    copies = [e for e in profile.events() if e.name == "aten::clone" and e.input_shapes[0] == [30, 16]]
    assert not copies and model.model.layers[0].mlp.up_proj.weight is frozen


def test_a_loss_may_switch_to_training_mode_and_change_its_batch():
    def popping(model, batch):
        return loss(model.train(), (batch["x"], batch.pop("labels")))

    ends = []
    for is_probed in (False, True):
        optimizer = optim.SGD((model := network()).parameters())
        if is_probed:
            torchreg.regularize(model, optimizer, [{"x": 5 + VAL[0], "labels": VAL[1]}], popping)
        fit(model, optimizer, 9)
        ends.append(model.state_dict())
    assert_close(*ends, atol=0, rtol=0)


def test_a_loss_that_exists_only_in_training_mode_is_told_so():
    def detector(model, batch):
        return sum(({"box": loss(model, batch)} if model.training else []).values())

    with pytest.raises(ValueError, match="eval mode"):
        torchreg.regularize(model := network(), optim.SGD(model.parameters()), [VAL], detector)


def test_an_encoder_with_a_frozen_first_layer_and_padding():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2)
    model.layers[0].requires_grad_(False)
    batch = torch.randn(4, 5, 8), torch.arange(5).expand(4, 5) >= 3

    def padded(model, batch):
        return model(batch[0], src_key_padding_mask=batch[1])[:, 0, 0].square().mean()

    handle = torchreg.regularize(model, optimizer := optim.SGD(model.parameters()), [batch], padded)
    padded(model, batch).backward()
    optimizer.step()
    assert handle.state_dict()["controller"]["history"]


def test_fabric_in_true_half_precision():
    fabric = Fabric(accelerator="cpu", precision="bf16-true")
    model, optimizer = fabric.setup(model := network(), optim.SGD(model.parameters()))
    handle = regularized(model, optimizer)
    fit(model, optimizer, 2)
    assert 0.5 < handle.state_dict()["controller"]["history"][0][1] < 5


def test_the_trainer_on_two_gpus_probes_one_loss(tmp_path):
    fitter = transformers_support.trainer(tmp_path, model=transformers_support.Regression())
    fitter.args._n_gpu = 2
    host = torchreg.trainers.transformers_host.TrainerHost(fitter)
    batch = torch.utils.data.default_collate(transformers_support.TEXTS[:4])
    assert_close(host.loss(None, True).function(fitter.model, batch)["loss"], fitter.model(**batch)["loss"])


class Logging(Task):
    def __init__(self):
        super().__init__()
        self.ema, self.updates = timm.utils.ModelEmaV3(self.net), []

    def training_step(self, batch, index):
        self.ema.update(self.net)
        UPDATES.append(index)
        return super().training_step(batch, index)

    def validation_step(self, batch, index):
        self.log("val_loss", 100 + (error := loss(self.net, batch)))
        if self.current_epoch:
            self.net(batch[0]).numpy()
        return 1 - error / batch[1].var()


UPDATES = []


def test_the_logged_loss_is_probed_and_training_step_is_not_called():
    UPDATES.clear()
    trainer(callback := Regularize(), max_steps=12).fit(Logging(), TRAINING, VALIDATION)
    history = callback.handles[0].state_dict()["controller"]["history"]
    assert len(UPDATES) == 12 and len(history) == 3 and all(sample[1] > 100 for sample in history)


def test_a_resume_after_a_late_first_validation_is_bit_exact(tmp_path):
    def fitted(epochs, **options):
        (task := Logging()).net[2].p = 0.0
        late = {"check_val_every_n_epoch": 5, "num_sanity_val_steps": 0}
        fitter = trainer(callback := Regularize(), max_steps=-1, max_epochs=epochs, **late)
        fitter.fit(task, TRAINING, VALIDATION, **options)
        return fitter, callback.handles[0].state_dict()["controller"]

    fitted(6)[0].save_checkpoint(tmp_path / "last.ckpt")
    assert fitted(10)[1] == fitted(10, ckpt_path=tmp_path / "last.ckpt")[1]


def test_a_probe_makes_no_float64_tensor_on_the_device():
    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
                sizes.append(result.numel())
            return result

    sizes = []
    regularized(model := network(), optimizer := optim.Adam(model.parameters()))
    with Watch():
        fit(model, optimizer, 5)
    assert max(sizes) < 64  # only the few inner products, which have moved to the CPU


class Meter:
    def __init__(self):
        self.count, self.total, self.seen = 0, numpy.zeros(1), []

    def update(self, value):
        self.count += 1
        self.total += value.item()
        self.seen.append(value.item())

    def compute(self):
        return self.count, self.total.item(), self.seen


# How a module holds a running sum, adds to it, and reads it.
SUMS = {
    "an object": (Meter, Meter.update, Meter.compute),
    "an object in a dict": (
        lambda: {"a": Meter()},
        lambda d, v: d["a"].update(v),
        lambda d: d["a"].compute(),
    ),
    "an object in another": (
        lambda: SimpleNamespace(a=Meter()),
        lambda s, v: s.a.update(v),
        lambda s: s.a.compute(),
    ),
    "a metric in a list": (
        lambda: [SumMetric()],
        lambda s, v: s[0].update(v),
        lambda s: s[0].compute().item(),
    ),
    "an array": (lambda: numpy.zeros(1), lambda a, v: a.__iadd__(v.item()), lambda a: a.item()),
    "a tensor in a dict": (
        lambda: {"a": torch.zeros(())},
        lambda d, v: d["a"].add_(v),
        lambda d: d["a"].item(),
    ),
}


@pytest.mark.parametrize("kind", SUMS)
def test_what_a_module_sums_in_validation_stays_its_own(kind):
    build, update, read = SUMS[kind]

    class Summing(Task):
        def validation_step(self, batch, index):
            self.log("val_loss", value := loss(self.net, batch))
            update(self.sums, value.detach())

    found = []
    for ours in ([], [Regularize(keep_best=True), Curves(None)]):
        torch.manual_seed(0)
        (module := Summing()).sums = build()
        trainer(*ours, max_steps=12).fit(module, TRAINING, VALIDATION)
        found.append(read(module.sums))
    assert found[0] == found[1] != read(build())


def test_what_another_thread_or_a_stream_has_is_not_wound_back():
    model = network()
    model.queue, model.stream = Queue(), iter(DataLoader(range(9)))

    def reading(model, batch):
        model.queue.put(int(next(model.stream)))
        return loss(model, batch)

    torchreg.fisher(model, [VAL, VAL], reading)
    assert list(model.queue.queue) == [0, 1] and len(list(model.stream)) == 7


def test_a_model_may_hold_its_own_handle():
    states = []
    for holds_it in (False, True):
        optimizer = optim.Adam((model := network()).parameters())
        handle = torchreg.regularize(model, optimizer, [VAL], loss, keep_best=True)
        model.handle = handle if holds_it else None
        assert helpers_of(model, model) == []
        torch.manual_seed(0)
        fit(model, optimizer, 20)
        handle.load_best()
        states.append(model.state_dict())
    assert_close(*states, atol=0, rtol=0)
