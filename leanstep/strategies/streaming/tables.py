"""Which embeddings and heads can stay on the host, and what that costs."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from leanstep.analysis.analysis import Analysis
from leanstep.backends.backend import size_of, stored_bytes
from leanstep.core.resources import Resource
from leanstep.runtime.blocks import Block
from leanstep.strategies.host_tables import HOST_RATE
from leanstep.strategies.sliced_loss.strategy import find_heads
from leanstep.tracing.estimate import Estimate
from leanstep.tracing.lifetimes import Lifetimes

_SMALLEST_SHARE = 0.01  # of all weights. A smaller table is not worth a wait for its indices


@dataclass(frozen=True, eq=False)
class Table:
    name: str  # of the first module that holds it, by which a plan names it
    weight: Tensor
    readers: list[Block]
    logits: int = 0  # of the whole batch, if it is a head

    @property
    def is_head(self) -> bool:
        return self.logits > 0


def embeddings(analysis: Analysis) -> list[Table]:
    """The weights that only embedding modules read."""
    found = []
    for weight in _movable(analysis, analysis.profile.looked_up):
        holders = analysis.partitioner.holders(weight)
        if all(isinstance(block.module, nn.Embedding) for block in holders):
            found += _table(analysis, weight, holders, holders)
    return found


def heads(analysis: Analysis) -> list[Table]:
    """The weights that the sliced loss takes in tiles, tied or not."""
    pattern, found = analysis.fact(find_heads), []
    readers = [Block(name, m) for name, m in analysis.workload.model.named_modules() if m in pattern.users]
    for weight in () if pattern.obstacle else _movable(analysis, pattern.weights):
        holders = analysis.partitioner.holders(weight)
        found += _table(analysis, weight, holders, [] if None in pattern.users else readers, pattern.logits)
    return found


def _movable(analysis: Analysis, weights: set[Tensor]) -> list[Tensor]:
    profile, every = analysis.profile, list(analysis.workload.model.parameters())
    least = _SMALLEST_SHARE * sum(map(stored_bytes, every))
    fixed = profile.hooked | profile.sparse_gradients | profile.written_parameters
    plain = (p for p in every if p in weights and p not in fixed and type(p) is nn.Parameter)
    return [p for p in plain if p.dim() == 2 and p.is_contiguous() and size_of(p) >= least]


def _table(
    analysis: Analysis, weight: Tensor, holders: list[Block], readers: list[Block], logits: int = 0
) -> list[Table]:
    """With no `readers`, every call of the step is looked at."""
    partitioner, first = analysis.partitioner, holders[0]
    if next(first.module.children(), None) is not None or any(map(partitioner.obstacle, holders)):
        return []
    # A custom function would save the host's weight, and use it in backward where no mode sees it.
    is_hidden = analysis.profile.has_custom_functions and weight in analysis.profile.read_without_gradient
    if is_hidden or (readers and not partitioner.is_read_only_in(weight, readers)):
        return []
    return [Table(first.name, weight, readers, logits)]


def estimate_table(table: Table, estimate: Estimate, analysis: Analysis) -> None:
    recorded, weight, size = estimate.recorded, table.weight, size_of(table.weight)
    estimate.hold(-size)
    estimate.host_bytes += size
    if weight in recorded.gradients:
        estimate.sizes[_gradients(recorded, weight)] = 0
    link = analysis.hardware.link_bandwidth
    lookups = [block for block in table.readers if isinstance(block.module, nn.Embedding)]
    for span in (span for block in lookups for span in recorded.spans(block)):
        rows = estimate.sizes[span.outputs].sum()
        estimate.sync(span.start)
        estimate.spend(span.start + 1, work=rows / link + rows / HOST_RATE)
        if weight.requires_grad:
            estimate.hold(min(rows, size), span.backward_start, span.backward_end)
            estimate.sync(min(span.backward_start, recorded.end - 2))
            estimate.spend(span.backward_end, work=rows / link + rows / HOST_RATE)
    if table.is_head:
        _estimate_head(table, estimate, analysis)


def _gradients(recorded: Lifetimes, weight: Tensor) -> list[int]:
    """The table's gradient, and the parts that it is summed from."""
    if weight not in recorded.dropped:
        made = np.flatnonzero((recorded.born > recorded.backward) & (recorded.freed <= recorded.update))
        parts = [index for index in made if recorded.allocations[index].shape == weight.shape]
        recorded.dropped[weight] = [recorded.gradients[weight], *parts]
    return recorded.dropped[weight]


def _estimate_head(table: Table, estimate: Estimate, analysis: Analysis) -> None:
    """Each tile's products hide the next one's upload. A frozen head takes a third product."""
    recorded, weight, hardware = estimate.recorded, table.weight, analysis.hardware
    is_half = weight.element_size() == 2 or Resource.PRECISION in estimate.claims
    rate = hardware.half_flops if is_half else hardware.fp32_flops
    product = 2 * table.logits * weight.size(1) / estimate.passes / rate
    upload = size_of(weight) / hardware.link_bandwidth
    if weight.requires_grad:  # from the second pass on, the gradient so far comes over too
        backward = max(0, upload * (2 - 1 / estimate.passes) - 3 * product)
    else:
        backward = max(product, upload - product)
    estimate.spend(recorded.backward, work=max(0, upload - product) + backward)
    spans = [span for block in table.readers for span in recorded.spans(block)]
    last = max(spans, key=lambda span: span.end, default=None)
    tiles = min(2 * estimate.update.slice_bytes, size_of(weight)) * (1 + weight.requires_grad)
    estimate.hold(tiles, last.start if last else 0, last.backward_end if last else recorded.update)
