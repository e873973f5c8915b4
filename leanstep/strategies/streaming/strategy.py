"""Keep blocks' weights, gradients and optimizer state on the host. They visit the device in turn."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.analysis.analysis import Analysis
from leanstep.backends.backend import size_of
from leanstep.core.figures import Numerics
from leanstep.core.resources import Resource
from leanstep.runtime.blocks import Block, Forward
from leanstep.runtime.generators import torch_generators
from leanstep.runtime.hooks import Hooks, Layer
from leanstep.runtime.quantized import quantized_weights
from leanstep.strategies.base import Declined, Strategy, counted, require_host, require_parts
from leanstep.strategies.gradient_offload import keep_on_host, why_gradients_stay
from leanstep.strategies.host_tables import HostTables, TableCalls
from leanstep.strategies.host_update import host_update_obstacle, may_update_on_host, update_on_host
from leanstep.strategies.recomputation.blocks import Recomputation
from leanstep.strategies.recomputation.kept_results import KeptResults, keeps_attention
from leanstep.strategies.streaming.streamer import Streamer
from leanstep.strategies.streaming.tables import Table, embeddings, estimate_table, heads
from leanstep.tracing.estimate import Estimate
from leanstep.units import format_size

_OPERATORS = 7  # to bring one weight over for both passes
_GOLDEN = (5**0.5 - 1) / 2
_SMALLEST_SHARE = 0.01  # of a block's weights: norms and biases stay on the device
_TRAINED_PENALTY = 1.1  # the model is no longer on the device between steps
_FROZEN_PENALTY = 1.04  # uploads alone hide behind arithmetic, and a step can still be retried


class _Moved(NamedTuple):
    blocks: dict[Block, list[Tensor]]
    tables: list[Table]

    @property
    def weights(self) -> list[Tensor]:
        return [*(p for own in self.blocks.values() for p in own), *(table.weight for table in self.tables)]


@dataclass(frozen=True)
class WeightStreaming(Strategy):
    """ZeRO-Infinity's parameter offload. Weights cross the link for both passes, and blocks run twice."""

    name = "weight_streaming"
    role = "graded"
    claims = frozenset({Resource.WEIGHTS, Resource.GRADIENT_STORAGE})
    lowers = frozenset({"weights"})
    uses_host = True
    layer = Layer.WEIGHTS
    helps_evaluation = True
    places_state = True

    blocks: list[str] | None = None  # with the modules of embeddings and heads. None: all that are found
    prefetch: bool = True
    update_on_host: bool | None = None  # so that their optimizer state never moves

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        require_host(analysis)
        tables = [*analysis.fact(embeddings), *analysis.fact(heads)]
        # A frozen embedding sends only the rows that are read. Nothing hides the other tables' traffic.
        first = [table.name for table in tables if not (table.is_head or table.weight.requires_grad)]
        last = [table.name for table in tables if table.name not in first]
        blocks = [block.name for block in analysis.fact(_blocks) if block.name not in (*first, *last)]
        # Spread out, so that a resident block's arithmetic hides the next one's upload.
        order = [*first, *sorted(blocks, key=lambda name: (blocks.index(name) + 1) * _GOLDEN % 1), *last]
        if not order:
            raise Declined("No block has weights that only it uses.")
        places = {name: place for place, name in enumerate((*first, *blocks, *last))}
        levels = [cls(sorted(order[:count], key=places.__getitem__)) for count in range(1, len(order) + 1)]
        levels.append(replace(levels[-1], prefetch=False))
        if not any(p.requires_grad for p in levels[-1]._moved(analysis).weights):
            return [levels]
        require_parts(analysis)
        on_host = [replace(level, update_on_host=True) for level in levels]
        return [levels, on_host] if may_update_on_host(analysis) else [levels]

    def _chosen(self, analysis: Analysis) -> list[Block]:
        return analysis.fact(_blocks) if self.blocks is None else list(map(analysis.block, self.blocks))

    def _moved(self, analysis: Analysis, kept: Collection[Tensor] = (), *, slices: bool = True) -> _Moved:
        """`kept` must be found in their modules. If the loss is in `slices`, it fetches its heads itself."""
        tables = [table for table in analysis.fact(embeddings) if table.weight not in kept]
        if slices and (self.blocks is None or any(map(_is_layer, self._chosen(analysis)))):
            tables += analysis.fact(heads)
        tables = [table for table in tables if self.blocks is None or table.name in self.blocks]
        apart, blocks = {table.weight for table in tables}, {}
        whole = {*kept, *(table.weight for table in tables if table.is_head)}
        for block in self._chosen(analysis):
            own = _weights(block, analysis)
            if whole.isdisjoint(own) and (rest := [p for p in own if p not in apart]):
                blocks[block] = rest
        return _Moved(blocks, tables)

    def estimated_saving(self, analysis: Analysis) -> float:
        moved = self._moved(analysis)
        largest = max((sum(map(size_of, weights)) for weights in moved.blocks.values()), default=0)
        return sum(map(size_of, moved.weights)) + (0 if self.prefetch else largest)

    def penalty(self, analysis: Analysis) -> float:
        weights = (p for block in self._chosen(analysis) for p in _weights(block, analysis))
        return _TRAINED_PENALTY if any(p.requires_grad for p in weights) else _FROZEN_PENALTY

    def obstacle(self, analysis: Analysis) -> str:
        if analysis.ranks > 1:
            return "gradients on the host cannot be reduced across ranks"
        reason = next(filter(None, map(analysis.partitioner.obstacle, self._chosen(analysis))), "")
        return reason or (host_update_obstacle(analysis) if self.update_on_host else "")

    def _place(self, step: Hooks | Estimate, kept: Collection[Tensor], analysis: Analysis) -> _Moved:
        moved = self._moved(analysis, kept, slices=Resource.LOGITS in step.claims)
        step.placement.weights_on_host.update(moved.weights)
        step.update.in_parts |= any(p.requires_grad for p in moved.weights)
        step.update.early -= {table.weight for table in moved.tables}  # their gradients come in parts
        if self.update_on_host:
            update_on_host(step, moved.weights, analysis)
        return moved

    def apply(self, hooks: Hooks, analysis: Analysis) -> None:
        moved = self._place(hooks, hooks.placement.weights_kept, analysis)
        if moved.blocks:
            self._stream(hooks, moved.blocks, analysis)
        looked_up = [table for table in moved.tables if not table.is_head]
        tables = HostTables(hooks, [table.weight for table in looked_up])
        for block in {block for table in looked_up for block in table.readers}:
            hooks.wrap(block, lambda forward: partial(_looking_up, tables, forward))
        streamed = hooks.placement.weights_on_host
        hooks.assume(self.name, "the gradient hooks", lambda: any(_torch.gradient_hooks(streamed)))
        if any(p.requires_grad for p in streamed):
            require_parts(analysis)
            if _waits_for_norm(analysis) and hooks.scaler is None:
                keep_on_host(hooks, self.name, streamed)

    def _stream(self, hooks: Hooks, weights: dict[Block, list[Tensor]], analysis: Analysis) -> None:
        blocks = list(weights)
        calls = sorted(
            (call.start, i) for i, block in enumerate(blocks) for call in analysis.partitioner.calls_of(block)
        )
        streamer = Streamer(hooks, weights, [blocks[i] for _, i in calls] if self.prefetch else [])
        hooks.around_pass.append(streamer.micro_batch)
        # Backward needs the weights again, and recomputing is what lets them go in between.
        memo = partial(KeptResults, torch_generators(hooks.backend.device), products=False)
        recomputation = Recomputation(
            hooks, self.name, memo if keeps_attention(analysis.profile, hooks.claims) else None
        )
        for block in blocks:
            hooks.wrap(block, lambda forward, block=block: partial(streamer.run, block, forward))  # type: ignore[misc]
            recomputation.add(block, analysis.effects(block))

    def estimate(self, estimate: Estimate, analysis: Analysis) -> None:
        recorded, link = estimate.recorded, analysis.hardware.link_bandwidth
        moved = self._place(estimate, recorded.weights_kept, analysis)
        streamed = moved.blocks
        if _waits_for_norm(analysis):
            estimate.gradients_on_host.update(p for p in moved.weights if p.requires_grad)
        for table in moved.tables:
            estimate_table(table, estimate, analysis)
        for block, weights in streamed.items():
            size = sum(map(size_of, weights))
            estimate.recompute(block, keeps="attention" * keeps_attention(analysis.profile, estimate.claims))
            estimate.hold(-size)
            estimate.host_bytes += size
        calls = sorted(
            ((span, weights) for block, weights in streamed.items() for span in recorded.spans(block)),
            key=lambda pair: pair[0].start,
        )
        for index, (span, weights) in enumerate(calls):
            size, trained = sum(map(size_of, weights)), sum(size_of(p) for p in weights if p.requires_grad)
            start, back = span.start, span.backward_start
            if self.prefetch:
                start = calls[index - 1][0].start if index else 0
                back = calls[index + 1][0].backward_start if index + 1 < len(calls) else back
            estimate.hold(size, start, span.end)
            estimate.transfer(size, start, span.start)
            estimate.spend(
                span.start, host=_OPERATORS * len(weights) * analysis.hardware.seconds_per_operator
            )
            if span.backward_start < span.backward_end:
                estimate.hold(size, back, span.backward_end)
                estimate.transfer(size, back, span.backward_start)
                # From the second pass on, the gradient so far comes over too, and nothing hides that.
                estimate.spend(span.backward_end, work=trained / link * (1 - 1 / estimate.passes))

    def describe(self, analysis: Analysis) -> str:
        moved, sentences = self._moved(analysis), []
        if size := sum(size_of(p) for weights in moved.blocks.values() for p in weights):
            sentences.append(
                f"Keeps {format_size(size)} of weights on the host, with their optimizer state, "
                f"and recomputes those {counted(len(moved.blocks), 'block')}."
            )
        if size := sum(size_of(table.weight) for table in moved.tables if not table.is_head):
            sentences.append(
                f"The host keeps {format_size(size)} of embeddings, and sends the rows that are read."
            )
        if size := sum(size_of(table.weight) for table in moved.tables if table.is_head):
            sentences.append(
                f"Beside the sliced loss, the head's {format_size(size)} come over a tile at a time."
            )
        return " ".join([*sentences, *["The host updates those weights."] * bool(self.update_on_host)])

    def numerics(self, analysis: Analysis) -> Numerics:
        return "reordered_sums" if self.update_on_host else "identical"

    def suspects(self) -> list[str]:
        return self.blocks or []


def _looking_up(tables: HostTables, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    with TableCalls(tables):
        return forward(*args, **kwargs)


def _waits_for_norm(analysis: Analysis) -> bool:
    return analysis.workload.max_grad_norm is not None and not why_gradients_stay(analysis)


def _is_layer(block: Block) -> bool:
    return next(block.module.children(), None) is None


def _blocks(analysis: Analysis) -> list[Block]:
    return analysis.partitioner.weight_blocks()


def _weights(block: Block, analysis: Analysis) -> list[Tensor]:
    return analysis.fact(_weights_by_block)(block)


def _weights_by_block(analysis: Analysis) -> Callable[[Block], list[Tensor]]:
    return cache(partial(_find_weights, analysis))


def _find_weights(analysis: Analysis, block: Block) -> list[Tensor]:
    """The block's own weights. Of a frozen one that is quantized, the tensors that hold its data."""
    quantized, weights = quantized_weights(block.modules()), analysis.partitioner.own_weights(block)
    own: list[Tensor] = [p for p in weights if type(p) is torch.nn.Parameter]
    own += [part for p in weights if p in quantized and not p.requires_grad for part in quantized[p].data]
    own = [p for p in own if p not in analysis.profile.hooked]  # the hooks would not fire
    total = sum(map(size_of, own))
    return [p for p in own if p.dim() and size_of(p) >= total * _SMALLEST_SHARE]
