"""What an update in parts costs, counted from its settings. It mirrors `runtime.update.Updater`."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from leanstep.backends.backend import size_of
from leanstep.runtime.optimizer_traits import CALL_SECONDS, OptimizerTraits
from leanstep.runtime.placement import Placement
from leanstep.runtime.update import BACKLOG_SLICES, STREAMS, UpdateSettings

_SLICE_OPERATORS, _STAGED_OPERATORS, _UNFUSED_OPERATORS = 5, 2.5, 10


class Cost(NamedTuple):
    calls: float  # seconds of Python
    operators: float
    traffic: float  # device memory that a fused kernel reads and writes
    link_bytes: float  # in the busier direction
    state_on_host: float


@dataclass(frozen=True)
class UpdateCosts:
    parameters: dict[Tensor, Cost]
    buffers: float  # staging and temporaries, from the first update on
    backlog: float  # gradients that wait for their update


def update_costs(
    parameters: list[Tensor], update: UpdateSettings, placement: Placement, traits: OptimizerTraits
) -> UpdateCosts:
    costs, copies, slice_bytes = {}, traits.state_copies, update.slice_bytes
    most_staged = moved = largest = whole = 0.0
    for parameter in parameters:
        size, staged, state = size_of(parameter), 0.0, 0.0
        if parameter in placement.weights_on_host:
            state = copies
            staged = copies + (0 if parameter in update.early else 2)
        elif parameter in placement.state_on_host:
            staged = state = copies - placement.state_kept.get(parameter, 0)
        link = size * max(staged, state + (parameter in placement.weights_on_host))
        if traits.separable:
            calls = float(bool(link)) or size / slice_bytes
            operators, whole = _SLICE_OPERATORS + _STAGED_OPERATORS * staged, max(whole, size * staged)
        elif link or (not update.fused and size > slice_bytes):
            calls = float(-(-size // slice_bytes))
            operators = calls * (_SLICE_OPERATORS + _STAGED_OPERATORS * staged)
            most_staged, moved = max(most_staged, staged), moved + size
        else:
            calls = size / slice_bytes if parameter in update.early or not update.fused else 0.0
            operators = 2 * calls
        operators += 0 if update.fused else _UNFUSED_OPERATORS * calls
        costs[parameter] = Cost(calls * CALL_SECONDS, operators, size * (3 + 2 * copies), link, size * state)
        largest = max(largest, size)
    if traits.separable:  # one parameter's state comes over while the last one's goes back
        return UpdateCosts(costs, 2 * whole + traits.single_temporaries * largest, slice_bytes)
    temporaries = 0 if update.fused else (traits.shared_temporaries or traits.single_temporaries)
    buffers = STREAMS * most_staged * slice_bytes + temporaries * min(
        2 * slice_bytes, max(largest, slice_bytes)
    )
    return UpdateCosts(costs, buffers, slice_bytes + min(moved, BACKLOG_SLICES * slice_bytes))
