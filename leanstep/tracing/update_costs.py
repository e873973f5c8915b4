"""What an update in parts costs, counted from its settings. It mirrors `runtime.update.Updater`."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from leanstep.runtime.optimizer_traits import CALL_SECONDS, OptimizerTraits
from leanstep.runtime.placement import Placement
from leanstep.runtime.update import BACKLOG_SLICES, STREAMS, UpdateSettings
from leanstep.tracing.lifetimes import Array, Lifetimes

_SLICE_OPERATORS, _STAGED_OPERATORS, _UNFUSED_OPERATORS = 5, 2.5, 10


@dataclass(frozen=True)
class UpdateCosts:
    """Each array has an entry for each parameter with a gradient."""

    host_seconds: Array
    traffic: Array  # device memory that a fused kernel reads and writes
    link_bytes: Array  # in the busier direction
    state_on_host: float
    buffers: float  # staging and temporaries, from the first update on
    backlog: float  # gradients that wait for their update


def among(recorded: Lifetimes, parameters: Collection[Tensor]) -> Array:
    found = np.zeros(len(recorded.gradients), dtype=bool)
    found[[place for p in parameters if (place := recorded.places.get(id(p))) is not None]] = True
    return found


def update_costs(
    recorded: Lifetimes, update: UpdateSettings, placement: Placement, traits: OptimizerTraits
) -> UpdateCosts:
    sizes, copies, slice_bytes = recorded.weight_sizes, traits.state_copies, update.slice_bytes
    is_early, is_streamed = among(recorded, update.early), among(recorded, placement.weights_on_host)
    state = copies * (among(recorded, placement.state_on_host) | is_streamed)
    for parameter, kept in placement.state_kept.items():
        state = state - kept * (among(recorded, [parameter]) & ~is_streamed)
    staged = state + 2 * (is_streamed & ~is_early)
    link, largest = sizes * np.maximum(staged, state + is_streamed), sizes.max(initial=0)
    each = _SLICE_OPERATORS + _STAGED_OPERATORS * staged
    if traits.separable:  # one parameter's state comes over while the last one's goes back
        calls, operators = np.where(link > 0, 1, sizes / slice_bytes), each
        buffers = 2 * (sizes * staged).max(initial=0) + traits.single_temporaries * largest
        backlog = slice_bytes
    else:
        in_slices = (link > 0) | ((sizes > slice_bytes) & (not update.fused))
        together = sizes / slice_bytes * (is_early | (not update.fused))
        calls = np.where(in_slices, np.ceil(sizes / slice_bytes), together)
        operators = calls * np.where(in_slices, each, 2)
        temporaries = 0 if update.fused else (traits.shared_temporaries or traits.single_temporaries)
        buffers = STREAMS * staged[in_slices].max(initial=0) * slice_bytes
        buffers += temporaries * min(2 * slice_bytes, max(largest, slice_bytes))
        backlog = slice_bytes + min(sizes[in_slices].sum(), BACKLOG_SLICES * slice_bytes)
    operators = operators + _UNFUSED_OPERATORS * calls * (not update.fused)
    seconds = calls * CALL_SECONDS + operators * recorded.hardware.seconds_per_operator
    return UpdateCosts(seconds, sizes * (3 + 2 * copies), link, (sizes * state).sum(), buffers, backlog)
