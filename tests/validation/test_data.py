"""A check is the user's own pass over their own validation data."""

import random
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.data.loader import MultiEpochsDataLoader
from torch import nn, optim
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler, TensorDataset, get_worker_info

import torchreg
from tests.auto.ridge import batches
from tests.validation.classes import TRAIN, VAL, data, fit, kept, loss, network, whole
from torchreg._core.batches import examples_in
from torchreg.validation import held_out
from torchreg.validation.sample import Rows, Sample


def point(validation, model=None, loss=loss, train=(TRAIN,)):
    return torchreg.Curves(model or network(), loss, train=train, validation=validation).log(0)


def by_class(examples):
    order = examples[1].argsort(stable=True)
    return examples[0][order], examples[1][order]


@pytest.mark.parametrize(("size", "shuffle"), [(1024, False), (1024, True), (48, False)])
def test_data_that_is_sorted_by_class_is_judged_whole(size, shuffle):
    rows = by_class(data(6000, 5))
    loader = DataLoader(TensorDataset(*rows), size, shuffle=shuffle)
    optimizer = optim.Adam((model := network()).parameters(), 0.02)
    handle = torchreg.regularize(model, optimizer, loader, loss, keep_best=True)
    fit(model, optimizer, 40)
    handle.load_best()
    assert kept(handle)["loss"] == pytest.approx(whole(model, rows), rel=1e-5)
    assert f"validation loss {whole(model, rows):.4g}" in handle.report()
    assert point(loader, model)["validation"] == pytest.approx(whole(model, rows), rel=1e-5)


@settings(max_examples=15)
@given(count=st.integers(1, 30_000), size=st.sampled_from([8, 100, 1024, 30_000]))
def test_a_sample_is_bounded_and_from_all_over_the_data(count, size):
    sample = Sample(Rows(True, True), 512, is_held=False)
    for batch in torch.arange(count).split(size):
        sample.add(batch)
    parts = [part.content for part in sample.parts(64)]
    rows = torch.cat(parts)
    assert min(count, 200) <= len(rows.unique()) == len(rows) <= 512 and max(map(len, parts)) <= 64
    assert sample.has_all == (count <= 512) and sample.examples_read == count
    assert abs(rows.double().mean() - (count - 1) / 2) <= 0.1 * count
    if size >= 64 and count > 500:  # each probe sees the whole range
        assert all(part.max() - part.min() > count / 2 for part in parts)


def test_a_sampler_of_the_user_s_own_picks_the_rows():
    class Last(SequentialSampler):
        def __iter__(self):
            return iter(range(80, 100))

        def __len__(self):
            return 20

    loader = DataLoader(rows := TensorDataset(*VAL), 8, sampler=Last(rows))
    assert point(loader)["validation"] == pytest.approx(whole(network(), rows[80:100]))


class Buckets:
    """It shuffles in place and counts its epochs, as such samplers do."""

    def __init__(self):
        self.buckets, self.epoch = [list(range(first, first + 4)) for first in range(0, 96, 4)], 0

    def __iter__(self):
        self.epoch += 1
        random.Random(self.epoch).shuffle(self.buckets)
        self.buckets[0].reverse()
        yield from self.buckets


class ByWorker(IterableDataset):
    def __iter__(self):
        return iter(batches(VAL, 20)[get_worker_info().id :: get_worker_info().num_workers])


def test_buckets_of_one_shape_and_a_stream_that_asks_for_its_worker():
    rows = [(x.expand(1 + index // 4, -1), y) for index, (x, y) in enumerate(zip(*TRAIN, strict=True))]
    found = point(
        DataLoader(rows, batch_sampler=Buckets()),
        loss=lambda m, b: loss(m, (b[0].mean(1), b[1])),
        train=[(TRAIN[0][:, None], TRAIN[1])],
    )
    assert found["validation"] == pytest.approx(found["train"], rel=1e-5)
    assert point(DataLoader(ByWorker(), None, num_workers=1))["validation"] == pytest.approx(whole(network()))


@pytest.mark.parametrize(
    "make",
    [
        lambda rows: DataLoader(rows, batch_sampler=Buckets()),
        lambda rows: MultiEpochsDataLoader(rows, 16, shuffle=True),
        lambda rows: DataLoader(rows, 16, shuffle=True, num_workers=1, persistent_workers=True),
    ],
)
def test_reading_a_loader_in_the_middle_of_its_pass_changes_nothing(make, monkeypatch):
    monkeypatch.setattr(held_out, "_SAMPLE", 40)  # so that each check reads it again
    orders = []
    for is_read in (False, True):
        model, loader, seen = network(), make(TensorDataset(*TRAIN)), []
        for epoch in range(2):
            for index, batch in enumerate(loader):
                seen.append(batch[0])
                if is_read and index == 2 and not epoch:
                    assert point(loader, model, train=loader)["validation"] == pytest.approx(
                        whole(model, TRAIN)
                    )
        orders.append(seen)
    assert_close(*orders, atol=0, rtol=0)


def test_only_a_stream_with_no_end_is_cut(monkeypatch):
    class Stream(IterableDataset):
        def __init__(self, count):
            self.count = count

        def __iter__(self):
            return (torch.full((300, 1), float(number)) for number in range(self.count))

    monkeypatch.setattr(held_out, "_ENDLESS", 50), monkeypatch.setattr(held_out, "_CUT", 11)
    for count, mean in ((49, 24), (10**12, 5)):
        loader = DataLoader(Stream(count), None)
        curves = torchreg.Curves(nn.Identity(), lambda m, x: x.mean(), train=loader, validation=loader)
        assert curves.log(0)["validation"] == mean and ("has no end" in curves.report()) == (count > 50)


def test_a_dense_adjacency_is_not_cut():
    def graph(count):
        return torch.randn(count, 12), torch.rand(count, count) / count, torch.randint(4, (count,))

    def on_a_graph(model, batch):
        return F.cross_entropy(batch[1] @ model(batch[0]), batch[2])

    optimizer, training = optim.Adam((model := network()).parameters()), graph(100)
    handle = torchreg.regularize(model, optimizer, [graph(300)], on_a_graph, keep_best=True)
    for _ in range(9):
        on_a_graph(model, training).backward()
        optimizer.step()
    assert len(handle.state_dict()["controller"]["history"]) == 3


def test_the_steps_of_a_sequence_stay_in_order():
    def in_time(model, x):
        if torch.is_grad_enabled():
            assert (x[1:, 0, 0] - x[:-1, 0, 0] == 1).all()
        return (model(x).cumsum(0) ** 2).mean()

    model, x = nn.Linear(1, 1), torch.arange(70.0).view(70, 1, 1)
    handle = torchreg.regularize(model, optimizer := optim.SGD(model.parameters(), 0.0), x.split(35), in_time)
    for _ in range(9):
        in_time(model, x[:20]).backward()
        optimizer.step()
    assert len(handle.state_dict()["controller"]["history"]) == 3


def test_no_graph_through_the_body_is_larger_than_training_s():
    optimizer, sizes = optim.Adam((model := network()).parameters()), []
    model[0].register_forward_hook(lambda _, x, out: sizes.extend([len(out)] * out.requires_grad))
    torchreg.regularize(model, optimizer, batches(data(512, 3), 256), loss, keep_best=True)
    for batch in batches(TRAIN, 4)[:12]:
        loss(model, batch).backward()
        optimizer.step()
    assert max(sizes) == 4 and len(sizes) > 12


def test_a_summed_loss_is_drawn_for_each_example():
    def summed(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="sum")

    found = point(batches(VAL, 128), loss=summed, train=batches(VAL, 32))
    assert found == pytest.approx(dict.fromkeys(found, whole(network())))


def test_one_large_batch_is_not_copied_and_not_changed():
    def careless(model, batch):
        return loss(model, (batch[0].mul_(2), batch[1]))

    rows, optimizer = data(100_000, 2), optim.Adam((model := network()).parameters())
    with torch.profiler.profile(record_shapes=True) as profile:
        handle = torchreg.regularize(model, optimizer, [rows], loss, keep_best=True)
        handle.load_best()
    assert not [e for e in profile.events() if e.name == "aten::copy_" and e.input_shapes[0] == [100_000, 12]]
    assert kept(handle)["loss"] == pytest.approx(whole(model, rows), rel=1e-5)
    point([rows], loss=careless)
    assert rows[0].equal(data(100_000, 2)[0])


def test_a_faulty_batch_beyond_the_sample_is_left_out_but_a_faulty_model_is_not():
    parts = batches(data(6400, 2), 32)
    parts[101][0][0] = torch.nan
    curves = torchreg.Curves(model := network(), loss, train=[TRAIN], validation=parts)
    rest = [torch.cat(each) for each in zip(*parts[:101], *parts[102:], strict=True)]
    assert curves.log(0)["validation"] == pytest.approx(whole(model, rest), rel=1e-5)
    assert "validation batch 102, which was left out" in curves.report()
    model[1].register_forward_hook(lambda _, x, out: out / (out.max() < 2.5))
    assert not curves.log(1)["validation"] < torch.inf


@dataclass
class Examples:
    x: torch.Tensor
    y: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (Examples, lambda batch: (batch.x, batch.y)),
        (lambda x, y: SimpleNamespace(name="a", x=x, y=y), lambda batch: (batch.x, batch.y)),
        (lambda x, y: (x.numpy(), y.numpy()), lambda batch: tuple(map(torch.from_numpy, batch))),
        (lambda x, y: (x.T, y), lambda batch: (batch[0].T, batch[1])),
        (lambda x, y: {"y": y, "x": {"steps": x.T}}, lambda batch: (batch["x"]["steps"].T, batch["y"])),
        (lambda x, y: (x, y, torch.eye(12)), lambda batch: batch[:2]),
        (lambda x, y: {"query": (x, y), "support": (x[:5], y[:5])}, lambda batch: batch["query"]),
        (lambda x, y: (list(x), y), lambda batch: (torch.stack(batch[0]), batch[1])),
        (lambda x, y: (x.tolist(), y.tolist()), lambda batch: tuple(map(torch.tensor, batch))),
        (lambda x, y: ([x, x], y, torch.ones(4)), lambda batch: (batch[0][0], batch[1])),
        (
            lambda x, y: (tuple(x), tuple({"label": label[None]} for label in y)),
            lambda batch: (torch.stack(batch[0]), torch.cat([each["label"] for each in batch[1]])),
        ),
        (
            lambda x, y: (pack_sequence(x), y),
            lambda batch: (pad_packed_sequence(batch[0], batch_first=True)[0], batch[1]),
        ),
    ],
)
def test_a_short_last_batch_counts_by_its_examples_in_any_holder(pack, unpack):
    packed = [pack(*batch) for batch in batches(VAL, 64)]
    found = point(packed, loss=lambda model, batch: loss(model, unpack(batch)), train=packed)
    assert found["validation"] == pytest.approx(whole(network()))


@given(st.lists(st.integers(1, 9), min_size=1, max_size=9), st.permutations(range(3)))
def test_ragged_sequences_count_once_each(lengths, order):
    sequences, labels = [torch.zeros(n, 11) for n in lengths], torch.zeros(len(lengths))
    for inputs in (sequences, pad_sequence(sequences), torch.cat(sequences)):
        parts = inputs, torch.tensor(lengths), labels
        assert examples_in([parts[index] for index in order]) == len(lengths)


@pytest.mark.parametrize("one", [VAL, list(VAL), (VAL[0], VAL[0][:, :1]), {"x": VAL[0], "y": VAL[1]}])
def test_a_single_batch_in_the_place_of_a_list_is_refused(one):
    with pytest.raises(TypeError, match=r"validation is a single batch.*\[\(inputs, targets\)\]"):
        point(one)


@pytest.mark.parametrize("parts", [VAL[0].split(50), [VAL[0][:100], VAL[0][100:, :5]]])
def test_batches_that_are_bare_tensors_are_no_single_batch(parts):
    expected = sum(part.mean() for part in parts) / len(parts)
    assert point(parts, loss=lambda model, x: x.mean(), train=parts)["validation"] == pytest.approx(
        expected.item(), abs=1e-6
    )


def test_a_batch_of_graphs_counts_by_its_graphs(monkeypatch):
    class Batch(SimpleNamespace):
        """As PyTorch Geometric's, whose first tensor has a row for each node."""

    monkeypatch.setitem(sys.modules, "torch_geometric.data", SimpleNamespace(Batch=Batch))
    assert examples_in(Batch(x=torch.zeros(30, 2), batch=torch.zeros(30), num_graphs=4)) == 4
