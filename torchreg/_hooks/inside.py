"""What a hook shows the built-in controllers."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from .._kernels.batching import spans
from .._model.sites import tensors_of
from .._model.wrappers import Model, Resolved
from .._tensors import full_precision, widen
from .modes import Decoupled, Mode
from .plan import gradients_of, indirect_omega, is_indirect


class Inside:
    """A `schedules.Training`. It follows the mode, whose plan may be replaced."""

    def __init__(self, given: Model, model: Resolved, mode: Mode) -> None:
        self.model, self.optimizer, self._mode = model, mode.optimizer, mode
        self.is_decoupled = isinstance(mode, Decoupled)
        self.replicas: ProcessGroup | None = None
        for wrapper in given.modules() if isinstance(given, nn.Module) else ():
            if isinstance(wrapper, nn.parallel.DistributedDataParallel):
                self.replicas = wrapper.process_group

    def term_names(self) -> list[str]:
        return [part.name for part in self._mode.plan.parts]

    def penalised(self) -> list[Tensor]:
        plan = self._mode.plan
        reads_all = not all(part.term.is_by_site for part in plan.parts)
        selected = {id(p) for part in plan.parts for slot in part.slots for p in slot.parameters.values()}
        return [p for p in plan.parameters if p.requires_grad and (reads_all or id(p) in selected)]

    def omega_gradients(self, term: int) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        plan = self._mode.plan
        part = plan.parts[term]
        for sites in plan.alike_sites(term):
            assert part.gauge.add_gradient is not None
            for span in spans(tensors_of(sites)):
                exact = [site.holding(widen(site.tensor)) for site in sites[span]]
                gradients = [torch.zeros_like(site.tensor) for site in exact]
                with full_precision(gradients[0].device):
                    part.gauge.add_gradient(exact, gradients, 1.0)
                yield tensors_of(sites[span]), gradients
        if is_indirect(part):
            for parameter, gradient in gradients_of([indirect_omega(part, part.gauge)], plan.parameters):
                yield [parameter], [gradient]
