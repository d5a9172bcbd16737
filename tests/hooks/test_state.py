import pytest
import torch

import torchreg
from tests.support import assert_same_weights, mlp, saved_and_loaded, train
from torchreg import L1, L2, SpectralNorm, attach
from torchreg.schedules import Budget, Cosine, TargetSparsity

HOOKS = {
    "spectral": lambda m, o: attach(
        L1(1e-3) + SpectralNorm(0.01), m, o, mode="proximal", schedule=Cosine(0, 1, steps=150)
    ),
    "budget": lambda m, o: attach(SpectralNorm(0.01), m, o, mode="decoupled", schedule=Budget(2.0)),
    "sparsity": lambda m, o: attach(L1(), m, o, mode="proximal", schedule=TargetSparsity(0.5)),
    "lipschitz": lambda m, o: attach(torchreg.Lipschitz(0.1, input_shape=(6,), target=0.1), m, o),
    "constraint": lambda m, o: torchreg.constrain(SpectralNorm(), m, o, bound=0.5, per="layer"),
}


@pytest.mark.filterwarnings("ignore:The proximal step")
@pytest.mark.parametrize("hook", HOOKS.values(), ids=HOOKS)
@pytest.mark.parametrize(("dtype", "half"), [(torch.float32, 100), (torch.bfloat16, 20)])
def test_a_run_equals_its_two_halves_bit_for_bit(hook, dtype, half, device):
    def start():
        model = mlp(6, 30, 30, 3, device=device, dtype=dtype)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        return model, optimizer, hook(model, optimizer)

    unbroken = start()
    train(*unbroken[:2], range(half))
    model_state, optimizer_state = (saved_and_loaded(part.state_dict()) for part in unbroken[:2])
    snapshot = unbroken[2].state_dict()
    train(*unbroken[:2], range(half, 2 * half))
    resumed = start()
    for part, state in zip(resumed, (model_state, optimizer_state, saved_and_loaded(snapshot)), strict=True):
        part.load_state_dict(state)
    train(*resumed[:2], range(half, 2 * half))
    assert_same_weights(unbroken[0], resumed[0], 0)
    assert (resumed[2].step, resumed[2].strength) == (2 * half, unbroken[2].strength)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state | {"format": 3}, "format 3.*Upgrade"),
        (lambda state: {"step": 3}, "not the state of a handle"),
        (
            lambda state: state | {"hook": "L1 (proximal)"},
            r"saved by L1 \(proximal\), but this hook is L2 \(gradient\)",
        ),
    ],
)
def test_a_foreign_state_is_refused_and_changes_nothing(change, message):
    model = mlp()
    handle = attach(L2(), model, torch.optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match=message):
        handle.load_state_dict(change(handle.state_dict() | {"step": 7, "factor": 3.0}))
    assert (handle.step, handle.factor) == (0, 1)
