"""The tuned kernels against the plain formulas."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import torchreg
from tests.support import assert_same_weights, mlp, pair, pose_as_accelerator, train
from torchreg import L1, L2, ElasticNet
from torchreg._core.kernels import batching, elementwise

each_penalty = pytest.mark.parametrize("tuned", [L1, L2, ElasticNet])


def plain(tuned):
    class Plain(tuned):
        def value(self, weight):
            return super().value(weight)

        def prox(self, weight, step):
            return super().prox(weight, step)

    return Plain


LAYOUTS = [
    lambda: torch.randn(200, 401),
    lambda: torch.randn(128, 640).T,
    lambda: torch.randn(128, 64, 3, 3).to(memory_format=torch.channels_last),
    lambda: torch.randn(5, 6)[:, ::2],
    lambda: torch.randn(()),
    lambda: torch.randn(0, 3),
]


@pytest.fixture
def _in_small_pieces(monkeypatch):
    """So that the layouts above span several."""
    monkeypatch.setattr(batching, "CPU_PIECE", 1 << 16)
    monkeypatch.setattr(elementwise, "_OWN_LAUNCH", 75_000)


@pytest.fixture(params=["as it is", "an accelerator", "an accelerator that counts the steps"])
def _on_every_device(request, monkeypatch, _in_small_pieces):
    if request.param != "as it is":
        pose_as_accelerator(monkeypatch, host_counts=request.param == "an accelerator")


@each_penalty
@pytest.mark.usefixtures("_on_every_device")
@pytest.mark.parametrize("mode", ["gradient", "decoupled", "proximal"])
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam, torch.optim.Adamax])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 2e-6)])
def test_hooks_on_every_layout(tuned, mode, optimizer, dtype, tolerance, device):
    results = []
    for penalty in (tuned, plain(tuned)):
        torch.manual_seed(0)
        weights = [make().to(device, dtype).requires_grad_() for make in LAYOUTS]
        torchreg.attach(penalty(0.5), weights, stepper := optimizer(weights, lr=0.05), mode=mode)
        for _ in range(2):
            for weight in weights:
                weight.grad = weight.detach().relu()  # exact zeros, where the step's limit applies
            stepper.step()
        results.append(weights)
    assert_close(*results, atol=tolerance, rtol=0)
    for a, b in zip(*results, strict=True):
        # In float32, a weight in a million lies within rounding of its threshold.
        assert ((a == 0) != (b == 0)).sum() <= (0 if dtype == torch.float64 else 2)


@pytest.mark.usefixtures("_on_every_device")
@pytest.mark.parametrize("mode", ["gradient", "decoupled", "proximal"])
@pytest.mark.parametrize("kind", ["output", "input", "reference", "importance"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 2e-6)])
def test_group_and_reference_hooks_on_every_layout(kind, mode, dtype, tolerance, device):
    tuned, results = torchreg.GroupLasso if kind in ("output", "input") else torchreg.L2SP, []
    for penalty in (tuned, plain(tuned)):
        torch.manual_seed(0)
        weights = torch.nn.ParameterList(make().to(device, dtype) for make in LAYOUTS[:4])
        weights[0].data[0], weights[0].data[:, 0] = 0, 0
        others = {name: torch.rand_like(weight) for name, weight in weights.named_parameters()}
        options = {"by": kind} if tuned is torchreg.GroupLasso else {"reference": others, kind: others}
        torchreg.attach(
            penalty(0.5, **options), weights, stepper := torch.optim.SGD(weights, 0.05), mode=mode
        )
        stepper.step()
        results.append(list(weights))
    assert_close(*results, atol=tolerance, rtol=0)


@each_penalty
@pytest.mark.usefixtures("_in_small_pieces")
@given(layouts=st.lists(st.sampled_from(LAYOUTS), min_size=1, max_size=3))
def test_loss_term_on_every_layout(tuned, device, layouts):
    weights = [make().to(device).requires_grad_() for make in layouts]
    values = tuned(0.3)(weights), plain(tuned)(0.3)(weights)
    assert_close(*values, rtol=1e-5, atol=0)
    assert_close(*(torch.autograd.grad(value, weights) for value in values))


@pytest.mark.usefixtures("_in_small_pieces")
@given(threads=st.integers(1, 24), rows=st.integers(1, 72), columns=st.integers(900, 4000))
def test_any_number_of_threads_shares_the_scratch_buffer(threads, rows, columns):
    weight = torch.randn(rows, columns, requires_grad=True)
    expected = weight.detach() - 0.05 * (0.5 * weight.sign() + weight)
    torchreg.attach(ElasticNet(1.0), [weight], stepper := torch.optim.SGD([weight], 0.05))
    weight.grad = torch.zeros_like(weight)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)
        stepper.step()
    assert_close(weight, expected)


@each_penalty
def test_every_kind_of_derivative(tuned):
    weight = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(tuned(0.3), weight, check_forward_ad=True, check_batched_grad=True)
    assert_close(torch.func.hessian(tuned())(weight), torch.autograd.functional.hessian(tuned(), weight))
    assert_close(torch.vmap(tuned())(weight), torch.stack([tuned()(row) for row in weight]))


@pytest.mark.parametrize("size", [30_000_000, 30_000_128])
def test_large_sums_keep_their_accuracy(size, device):
    weight = torch.full((size,), 0.1, device=device)
    assert L1()(weight).item() == pytest.approx(0.1 * size, rel=1e-5)
    assert L2()(weight).item() == pytest.approx(0.01 * size, rel=1e-5)


def test_float16_sums_do_not_overflow(device):
    assert (L1() + L2())(torch.ones(512, 512, dtype=torch.float16, device=device)) == 2 * 512**2


@each_penalty
def test_the_default_selection_compiles_to_one_graph(tuned):
    torch.compiler.reset()
    model, penalty = mlp(), tuned(0.1)
    assert_close(torch.compile(lambda: penalty(model), backend="aot_eager", fullgraph=True)(), penalty(model))


@pytest.mark.parametrize("mode", ["gradient", "proximal"])
@pytest.mark.slow
def test_compiled_hook_equals_the_eager_one_and_compiles_once(mode, device, request):
    if mode != "proximal":
        request.getfixturevalue("without_code_generation")
    torch.compiler.reset()
    models = pair(mlp(device=device))
    for model, compile in zip(models, (True, False), strict=True):
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        torchreg.attach(
            ElasticNet(0.01), model, optimizer, mode=mode, schedule=lambda n: 1 + n, compile=compile
        )
        train(model, optimizer, 1)
        with torch.compiler.set_stance("fail_on_recompile"):
            train(model, optimizer, 12)
    assert_same_weights(*models)


def test_a_subclass_with_its_own_formula_gets_neither_the_kernels_nor_the_prox():
    class Doubled(L1):
        def value(self, weight):
            return 2 * super().value(weight)

    weight = torch.ones(1, requires_grad=True)
    torchreg.attach(Doubled(), weight, optimizer := torch.optim.SGD([weight], 0.1))
    optimizer.step()
    assert weight.item() == pytest.approx(0.8)
    with pytest.raises(ValueError, match="Doubled has none"):
        torchreg.attach(Doubled(), weight, optimizer, mode="proximal")
