"""What an update in parts costs, counted from its settings. It mirrors `runtime.update.Updater`."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from leanstep.runtime.host_update import PLACES
from leanstep.runtime.optimizer_traits import CALL_SECONDS, OptimizerTraits
from leanstep.runtime.placement import Placement
from leanstep.runtime.update import BACKLOG_SLICES, UpdateSettings
from leanstep.runtime.update_slices import STREAMS
from leanstep.tracing.lifetimes import Array, Lifetimes

_SLICE_OPERATORS, _STAGED_OPERATORS, _UNFUSED_OPERATORS = 5, 2.5, 10


@dataclass(frozen=True)
class UpdateCosts:
    """Each array has an entry for each parameter with a gradient."""

    host_seconds: Array
    traffic: Array  # device memory that a fused kernel reads and writes
    link_bytes: Array  # in the busier direction
    host_work: Array  # seconds of the host's own arithmetic
    state_on_host: float
    host_buffers: float
    buffers: float  # staging and temporaries, from the first update on
    backlog: float  # gradients that wait for their update


def among(recorded: Lifetimes, parameters: Collection[Tensor]) -> Array:
    found = np.zeros(len(recorded.gradients), dtype=bool)
    found[[place for p in parameters if (place := recorded.places.get(id(p))) is not None]] = True
    return found


def update_costs(
    recorded: Lifetimes,
    update: UpdateSettings,
    placement: Placement,
    traits: OptimizerTraits,
    gradients_on_host: Collection[Tensor],
) -> UpdateCosts:
    sizes, copies, slice_bytes = recorded.weight_sizes, traits.state_copies, update.slice_bytes
    is_early, is_streamed = among(recorded, update.early), among(recorded, placement.weights_on_host)
    state = copies * (among(recorded, placement.state_on_host) | is_streamed)
    for parameter, kept in placement.state_kept.items():
        state = state - kept * (among(recorded, [parameter]) & ~is_streamed)
    by_host, waits = among(recorded, placement.updated_on_host), among(recorded, gradients_on_host)
    staged = (state + 2 * (is_streamed & ~is_early)) * ~by_host
    link, largest = sizes * np.maximum(staged, state + is_streamed) * ~by_host, sizes.max(initial=0)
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
    host_work, host_buffers = np.zeros_like(sizes), 0.0
    if update.on_host is not None:
        sent = by_host * np.where(is_streamed, is_early, 2 - waits)  # the gradient, and a resident weight
        calls = np.where(by_host, np.ceil(sizes / slice_bytes), calls)
        operators, link = np.where(by_host, calls * each, operators), link + sizes * sent
        plain, scaled = (update.on_host.seconds(1, copies, scales=scales) for scales in (False, True))
        host_work = by_host * sizes * np.where(waits, scaled, plain)
        host_buffers = sent.max(initial=0) * slice_bytes * min(PLACES, calls[sent > 0].sum())
        backlog = max(backlog, slice_bytes + min(sizes[by_host].sum(), BACKLOG_SLICES * slice_bytes))
    seconds = calls * CALL_SECONDS + operators * recorded.hardware.seconds_per_operator
    traffic, on_host = sizes * (3 + 2 * copies) * ~by_host, (sizes * state).sum()
    return UpdateCosts(seconds, traffic, link, host_work, on_host, host_buffers, buffers, backlog)
