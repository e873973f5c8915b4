"""Run the user's code while planning, and leave no mark of it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from leanstep import _torch
from leanstep.core import trees
from leanstep.runtime.caches import caches_kept_clean
from leanstep.runtime.generators import RandomState, global_generators
from leanstep.runtime.iterators import rewindable
from leanstep.runtime.optimizer_state import extra_state, keep_tables, members, state_holders
from leanstep.runtime.placement import is_paged, move_state
from leanstep.runtime.python_state import PythonState
from leanstep.runtime.quantized import plain_tensors
from leanstep.runtime.reach import Reach
from leanstep.runtime.snapshot import can_copy, copies_of
from leanstep.runtime.workload import Workload


@contextmanager
def rewound(workload: Workload, where: torch.device) -> Iterator[Reach]:
    """Afterwards Python's state is as it was: variables, containers, arrays, iterators and generators.

    The values of tensors are the caller's care.
    """
    optimizer = workload.optimizer
    reach = workload.reach(*extra_state(optimizer), *(member.step for member in members(optimizer)))
    with rewindable(reach.iterators, trial=True), caches_kept_clean(reach), ExitStack() as undo:
        undo.callback(PythonState(reach, trial=True).restore)
        undo.callback(RandomState([*global_generators(where), *reach.generators]).restore)
        yield reach


@contextmanager
def preserved(
    workload: Workload, where: torch.device, *, updates: bool = False, also: tuple[Tensor, ...] = ()
) -> Iterator[None]:
    """Afterwards Python's state, buffers, gradients and the tensors in `also` are as they were.

    With `updates`, so are the weights and the optimizer, whose copies wait on the host.
    """
    parameters = workload.parameters()
    with ExitStack() as undo:
        for parameter in parameters:
            undo.callback(_give_gradient, parameter, parameter.grad)
        reach = undo.enter_context(rewound(workload, where))
        undo.enter_context(_torch.versions_kept(parameters))
        # A model that the loss trains by itself, such as a critic.
        own = set(parameters)
        outside = [
            t for t in (*reach.weights, *reach.tensors) if t.requires_grad and t.is_leaf and t not in own
        ]
        for weight in outside:
            undo.callback(_give_gradient, weight, weight.grad)
            weight.grad = None if weight.grad is None else weight.grad.clone()
        held = [tensor for tensor in reach.tensors if tensor in reach.held and can_copy(tensor)]
        for tensor, values in zip((*held, *also), copies_of([*held, *also]), strict=True):
            undo.callback(_give_values, tensor, values)
        # With real steps no profile has shown yet which other tensors change.
        others = [t for t in (*reach.tensors, *reach.weights) if t not in reach.held and can_copy(t)]
        if updates:
            undo.callback(move_state, workload.optimizer, where, but=set(parameters))
            undo.callback(_kept_on_host(workload.optimizer))
            for tensor in dict.fromkeys(plain_tensors(workload.model, [*parameters, *others, *outside])):
                undo.callback(_give_values, tensor, tensor.detach().to("cpu", copy=True))
        yield


def _give_gradient(parameter: Tensor, gradient: Tensor | None) -> None:
    parameter.grad = gradient if gradient is not None and gradient.device == parameter.device else None


def _give_values(parameter: Tensor, values: Tensor) -> None:
    parameter.data.copy_(values)


def _kept_on_host(optimizer: Optimizer) -> Callable[[], None]:
    """Return what puts the optimizer back as it is now."""
    tensors = Reach([], extra_state(optimizer)).tensors
    values = {tensor: tensor.detach().to("cpu", copy=True) for tensor in tensors}
    restore_tables, saved = keep_tables(optimizer), []
    for holder in state_holders(optimizer):
        states = trees.map_tensors(lambda t: t.to("cpu", copy=True), list(holder.state.values()))
        states = copy.deepcopy(states, {id(tensor): tensor for tensor in trees.tensors_in(states)})
        for own, copied in zip(holder.state.values(), states, strict=True):
            for key in [key for key, value in own.items() if is_paged(value)]:
                values[own[key]], copied[key] = copied[key], own[key]  # it gets its values back in place
        saved.append((holder.state, dict(zip(holder.state, states, strict=True))))

    def restore() -> None:
        for tensor, value in values.items():
            _give_values(tensor, value)
        restore_tables()
        for table, states in saved:
            table.update(states)

    return restore
