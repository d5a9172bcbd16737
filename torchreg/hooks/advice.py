"""What a report says of the terms: their strengths, how hard they pull, and the call that repeats them."""

import glob
import math

import torch
from torch import Tensor, nn

from .._core.model.selection import Catalogue, Selector
from .._core.optimizers.wrappers import updater
from .._core.tensors import add_up, gather, is_sharded, outside_autograd, squared, upcast
from ..penalties.base import Penalty
from .decoupled import Cautious, Decoupled
from .modes import Mode
from .plan import Part

_NEGLIGIBLE = 1e-3
_UNBOUNDED = (math.inf, -math.inf)  # defaults that have no literal


def pulls(mode: Mode, strengths: list[float], is_in_gradient: bool) -> dict[str, float]:
    """By term, ‖λ∇Ω‖ over what it competes with. `is_in_gradient` says that `.grad` has the penalty's."""
    plan, found = mode.plan, {}
    with outside_autograd(), mode.agreeing():
        own: list[dict[Tensor, Tensor]] = [{} for _ in plan.parts]
        for part, strength, gradients in zip(plan.parts, strengths, own, strict=True):
            for weights, units in plan.unit_gradients(part, part.measuring) if strength else ():
                gradients.update({p: strength * gather(unit) for p, unit in zip(weights, units, strict=True)})
        added = [each for part, each in zip(plan.parts, own, strict=True) if mode.through_gradient(part.term)]
        for name, gradients in zip(plan.names, own, strict=True):
            ours = {p: [each[p] for each in added if p in each and is_in_gradient] for p in gradients}
            rivals = [_rival(mode, p, ours[p]) for p in gradients]
            rival = float(add_up([squared(each).sum() for each in rivals if each is not None]))
            if rival > 0 or not gradients:
                square = float(add_up([squared(each).sum() for each in gradients.values()]))
                found[name] = math.sqrt(square / (rival or 1))
    return found


def _rival(mode: Mode, weight: Tensor, added: list[Tensor]) -> Tensor | None:
    """The data's gradient, or in decoupled mode the optimizer's step over its learning rate."""
    group = mode.optimizer.param_groups[mode.plan.group_of[id(weight)]]
    state = updater(mode.optimizer).state.get(weight, {})
    gradient = None if weight.grad is None else upcast(gather(weight.grad)).to_dense()
    momentum, spread = state.get("exp_avg", state.get("momentum_buffer")), None
    if "exp_avg_sq" in state and "betas" in group and state["exp_avg_sq"].shape == weight.shape:
        count = max(float(state.get("step", math.inf)), 1)
        spread = (upcast(gather(state["exp_avg_sq"])).abs() / (1 - float(group["betas"][1]) ** count)).sqrt()
        if isinstance(mode, Decoupled) and momentum is not None:
            mean = gather(momentum) / (1 - float(group["betas"][0]) ** count)
            return mean / (spread + group.get("eps", 1e-8))
    if isinstance(mode, Decoupled):
        return gradient if momentum is None else upcast(gather(momentum))
    return spread if gradient is None else gradient - sum(added, torch.zeros(()))


def strengths_in_words(mode: Mode, strengths: list[float]) -> str:
    sentences = [
        f"{name}: strength {strength:.3g}." if strength else f"{name}: off."
        for strength, name in zip(strengths, mode.plan.names, strict=True)
    ]
    if decay := max(group.get("weight_decay") or 0 for group in mode.optimizer.param_groups):
        sentences.append(f"This is on top of the optimizer's weight_decay of {float(decay):g}.")
    return " ".join(sentences)


def can_measure_alone(mode: Mode) -> bool:
    """A report is often printed by one rank, and some pulls need all of them."""
    needs_all = mode.plan.reads_whole_model or any(map(is_sharded, mode.plan.parameters))
    return not (needs_all and mode.replicas.group_or_world())


def too_weak(pulls: dict[str, float]) -> list[str]:
    return [
        f"{name} pulls only {pull:.1g} times as hard as the data, which is too small to matter. Raise its "
        "strength."
        for name, pull in pulls.items()
        if 0 < pull < _NEGLIGIBLE
    ]


def call_to_paste(mode: Mode, strengths: list[float], is_kept: bool, fading_steps: int) -> list[str]:
    """No lines where a term is the user's own, or has arguments that cannot be written out."""
    plan = mode.plan
    if not isinstance(plan.model, nn.Module):
        return []
    acting = [each for each in zip(plan.summands, plan.parts, strengths, strict=True) if each[2]]
    terms = [_code(penalty, part, strength, plan.model) for penalty, part, strength in acting]
    if not terms or None in terms:
        return []
    options = f'mode="{mode.name}"'
    if isinstance(mode, Cautious):
        options += ", cautious=True"
    if not mode.precondition:
        options += ", precondition=False"
    purpose = "To train from the start with these strengths:"
    if fading_steps:
        options += f", schedule=torchreg.schedules.Cosine(1, 0, steps={fading_steps})"
    elif is_kept:  # at a constant rate a penalty keeps Adam's steps large, so the last weights are noisy
        purpose = "To repeat this with fixed strengths, beside keep_best or a learning rate that falls to 0:"
    lines = [purpose, f"    torchreg.attach({' + '.join(map(str, terms))}, model, optimizer, {options})"]
    decays = [strength for _, part, strength in acting if part.kind == "L2" and type(mode) is Decoupled]
    return lines + [
        f"On its weights, that L2 equals AdamW's weight_decay={2 * decay:.4g}." for decay in decays
    ]


def _code(penalty: Penalty, part: Part, strength: float, model: nn.Module) -> str | None:
    selector, options = penalty._selector, dict(penalty._options())
    if not type(penalty).__module__.startswith("torchreg.") or getattr(penalty, "_importance", None):
        return None
    if part.kind != "ChannelLasso":
        options |= {"biases": True} if selector.biases else {}
        options |= {"norms": selector.norms} if selector.norms != (part.kind == "Lipschitz") else {}
    if selector.include is not None or selector.exclude:
        unfiltered = Selector(biases=selector.biases, norms=selector.norms)
        usual = [slot.name for slot in unfiltered.slots(Catalogue(model)) if slot.trainable]
        names = [slot.name for slot in part.slots]
        others = [name for name in usual if name not in names]
        if len(others) >= len(names) or not set(names) <= set(usual):
            options["include"] = list(map(glob.escape, names))
        elif others:
            options["exclude"] = list(map(glob.escape, others))
    if selector.stacked:
        options["stacked"] = [glob.escape(slot.name) for slot in part.slots if slot.stacked]
    if part.kind == "Prior" or getattr(penalty, "example_inputs", None) is not None:
        return None
    arguments = [f"{strength:.4g}"]
    arguments += [f"{name}={value!a}" for name, value in options.items() if value not in _UNBOUNDED]
    if part.kind == "L2SP":
        arguments.append("reference=model.state_dict()")
    return f"torchreg.{part.kind}({', '.join(arguments)})"
