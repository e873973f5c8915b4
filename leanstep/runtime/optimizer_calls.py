"""Calls into the user's optimizer. If memory runs out in one, nothing has changed or training stops."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

from leanstep import _torch
from leanstep.backends.backend import Backend, size_of
from leanstep.core.errors import UpdateInterruptedError
from leanstep.core.faults import is_out_of_memory
from leanstep.runtime.eager import Eager
from leanstep.runtime.optimizer_set import parts_of
from leanstep.runtime.optimizer_traits import Group, OptimizerTraits, Partial, State, writes_unseen
from leanstep.runtime.separable import is_separable


class OptimizerCalls:
    def __init__(self, optimizer: Optimizer, backend: Backend, traits: OptimizerTraits) -> None:
        self.optimizer, self.backend, self.traits = optimizer, backend, traits
        self.eager = Eager()  # an optimizer that compiles its update does so during backward too
        self.started = False  # some weight has changed
        self._is_securing = False  # memory that runs out now does so before the optimizer's own code

    # Made when first used, which is after the forward pass has been queued.
    @cached_property
    def groups(self) -> dict[Tensor, Group]:
        return {p: group for group in self.optimizer.param_groups for p in group["params"]}

    @cached_property
    def _partials(self) -> dict[int, Partial]:
        """For each group, by its id, what steps a part of it."""
        clones = {part: Partial(part) for part in parts_of(self.optimizer)}
        return {id(group): clone for part, clone in clones.items() for group in part.param_groups}

    @cached_property
    def whole(self) -> set[Tensor]:
        """The parameters whose optimizer takes no slices."""
        parts = filter(is_separable, parts_of(self.optimizer))
        return {p for part in parts for group in part.param_groups for p in group["params"]}

    def step(self, like: Tensor, states: dict[Tensor, State], fused: bool) -> None:
        group = self.groups[like]
        self.eager.exempt(self._partials[id(group)].step)(group, states, fused=fused)
        if fused:
            increment_version(list(states))  # as any other update does, which a cache may go by

    def secure(self, parameters: Sequence[Tensor]) -> None:
        """Allocate and free what the update will need, so that it cannot run out half-way."""
        if not self.backend.is_accelerator or not parameters:
            return
        groups: dict[int, list[Tensor]] = {}
        for parameter in parameters:
            groups.setdefault(id(self.groups.get(parameter)), []).append(parameter)
        stateless = [p for p in parameters if p in self.groups and not self.optimizer.state.get(p)]
        needed = max(groups.values(), key=lambda g: sum(map(size_of, g))) * self.traits.shared_temporaries
        needed += [max(parameters, key=size_of)] * self.traits.single_temporaries
        count = max(1, round(self.traits.state_copies))  # of tensors, which may be smaller than the weight
        sizes = [int(size_of(p) * self.traits.state_copies / count) for p in stateless] * count
        sizes += map(size_of, needed)
        self._is_securing = True
        held = [torch.empty(size, dtype=torch.uint8, device=self.backend.device) for size in sizes]
        self._is_securing = False
        del held

    def atomically(
        self, step: Callable[[], Any], parameters: Sequence[Tensor], watched: Sequence[Tensor] = ()
    ) -> None:
        """Run part of the update. If memory runs out, either nothing has changed or training stops."""
        states = self.optimizer.state
        found = list(map(states.get, parameters))
        stateless = [p for p, state in zip(parameters, found, strict=True) if not state]
        counters = [state.get("step") for state in found if state]
        watched = [*watched, *parameters, *(c for c in counters if isinstance(c, Tensor))]

        def progress() -> list[int]:
            """bitsandbytes writes past the count of versions, but counts each update just before it."""
            steps = (states.get(p, {}).get("step", 0) for p in parameters)
            return [*map(_torch.version, watched), *(step if type(step) is int else 0 for step in steps)]

        before, self._is_securing = progress(), False
        try:
            step()
        except BaseException as error:
            is_seen = self._is_securing or not any(map(writes_unseen, parts_of(self.optimizer)))
            if is_seen and not self.traits.opaque and before == progress():
                for parameter in stateless:
                    states.pop(parameter, None)
                raise
            self.started = True
            if is_out_of_memory(error):
                raise interrupted() from None
            raise
        self.started = True


def interrupted() -> UpdateInterruptedError:
    return UpdateInterruptedError(
        "Memory ran out after part of the update had been applied, so the weights are between two steps. "
        "Resume from the last saved state, with a lower budget or with the device to yourself."
    )
