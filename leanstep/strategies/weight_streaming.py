"""Keep blocks' weights, gradients and optimizer state on the host. They visit the device in turn."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from leanstep import _torch
from leanstep.analysis.analysis import Analysis
from leanstep.backends.backend import Event, size_of
from leanstep.core import tracer
from leanstep.core.resources import Resource
from leanstep.runtime.blocks import Block, Forward
from leanstep.runtime.generators import torch_generators
from leanstep.runtime.hooks import Hooks, Layer
from leanstep.runtime.quantized import quantized_weights
from leanstep.runtime.weak import weakly
from leanstep.strategies.base import (
    Declined,
    Strategy,
    counted,
    require_host,
    require_parts,
)
from leanstep.strategies.gradient_offload import keep_on_host, why_gradients_stay
from leanstep.strategies.recomputation.blocks import Recomputation
from leanstep.strategies.recomputation.kept_results import KeptResults, keeps_attention
from leanstep.tracing.estimate import Estimate
from leanstep.units import format_size

_OPERATORS = 7  # to bring one weight over for both passes
_GOLDEN = (5**0.5 - 1) / 2
_SMALLEST_SHARE = 0.01  # of a block's weights: norms and biases stay on the device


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
    penalty = 1.1  # the model is no longer on the device between steps

    blocks: list[str] | None = None  # None: every block that is found
    prefetch: bool = True

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        require_host(analysis)
        blocks = analysis.fact(_blocks)
        if not blocks:
            raise Declined("No block has weights that only it uses.")
        if any(p.requires_grad for block in blocks for p in _weights(block, analysis)):
            require_parts(analysis)
        # Spread out, so that a resident block's arithmetic hides the next one's upload.
        order = sorted(range(len(blocks)), key=lambda index: (index + 1) * _GOLDEN % 1)
        levels = [cls([blocks[i].name for i in sorted(order[:count])]) for count in range(1, len(blocks) + 1)]
        return [[*levels, replace(levels[-1], prefetch=False)]]

    def _chosen(self, analysis: Analysis) -> list[Block]:
        return analysis.fact(_blocks) if self.blocks is None else list(map(analysis.block, self.blocks))

    def _streamed(self, analysis: Analysis, kept: set[Tensor]) -> dict[Block, list[Tensor]]:
        found = {block: _weights(block, analysis) for block in self._chosen(analysis)}
        return {block: weights for block, weights in found.items() if kept.isdisjoint(weights)}

    def estimated_saving(self, analysis: Analysis) -> float:
        sizes = [sum(map(size_of, _weights(block, analysis))) for block in self._chosen(analysis)]
        return sum(sizes) + (0 if self.prefetch else max(sizes, default=0))

    def obstacle(self, analysis: Analysis) -> str:
        if analysis.ranks > 1:
            return "gradients on the host cannot be reduced across ranks"
        return next(filter(None, map(analysis.partitioner.obstacle, self._chosen(analysis))), "")

    def apply(self, hooks: Hooks, analysis: Analysis) -> None:
        weights = self._streamed(analysis, hooks.placement.weights_kept)
        blocks = list(weights)
        calls = sorted(
            (call.start, i) for i, block in enumerate(blocks) for call in analysis.partitioner.calls_of(block)
        )
        streamer = _Streamer(hooks, weights, [blocks[i] for _, i in calls] if self.prefetch else [])
        hooks.around_pass.append(streamer.micro_batch)
        # Backward needs the weights again, and recomputing is what lets them go in between.
        memo = partial(KeptResults, torch_generators(hooks.backend.device), products=False)
        recomputation = Recomputation(
            hooks, self.name, memo if keeps_attention(analysis.profile, hooks.claims) else None
        )
        for block in blocks:
            hooks.wrap(block, lambda forward, block=block: partial(streamer.run, block, forward))  # type: ignore[misc]
            recomputation.add(block, analysis.effects(block))
            hooks.placement.weights_on_host.update(weights[block])
        streamed = hooks.placement.weights_on_host
        hooks.assume(self.name, "the gradient hooks", lambda: any(_torch.gradient_hooks(streamed)))
        if any(p.requires_grad for p in hooks.placement.weights_on_host):
            require_parts(analysis)
            hooks.update.in_parts = True
            clips = analysis.workload.max_grad_norm is not None
            if clips and hooks.scaler is None and not why_gradients_stay(analysis):
                keep_on_host(hooks, self.name, streamed)

    def estimate(self, estimate: Estimate, analysis: Analysis) -> None:
        recorded, link = estimate.recorded, analysis.hardware.link_bandwidth
        streamed = self._streamed(analysis, recorded.weights_kept)
        for block, weights in streamed.items():
            size, trained = sum(map(size_of, weights)), sum(size_of(p) for p in weights if p.requires_grad)
            estimate.recompute(block, keeps="attention" * keeps_attention(analysis.profile, estimate.claims))
            estimate.hold(-size)
            estimate.host_bytes += size
            estimate.placement.weights_on_host.update(weights)
            estimate.update.in_parts |= bool(trained)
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
        blocks = self._chosen(analysis)
        size = sum(size_of(p) for block in blocks for p in _weights(block, analysis))
        return (
            f"Keeps {format_size(size)} of weights on the host, with their optimizer state, "
            f"and recomputes those {counted(len(blocks), 'block')}."
        )

    def suspects(self) -> list[str]:
        return self.blocks or []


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


class _Streamer:
    def __init__(self, hooks: Hooks, weights: dict[Block, list[Tensor]], order: list[Block]) -> None:
        self.hooks, self.backend, self._weights, self._order = hooks, hooks.backend, weights, order
        self._homes = {
            block: [
                (_torch.own_parameters(module), name, parameter)
                for module in block.modules()
                for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
                if type(parameter) is torch.nn.Parameter
                and any(parameter is weight for weight in weights[block])
            ]
            for block in weights
        }
        # A quantized weight must stay the same object, so it and its aliases are pointed at the copy.
        self._pointed = {
            block: [
                (tensor, part)
                for quantized in quantized_weights(block.modules()).values()
                for part in set(weights[block]).intersection(quantized.data)
                for tensor in (part, *quantized.aliases)
            ]
            for block in weights
        }
        self._host_gradients: dict[Tensor, Tensor] = {}
        self._saved: dict[Tensor, Event] = {}  # when each host gradient has arrived
        self._coming: dict[Block, tuple[dict[Tensor, Tensor], Event]] = {}
        self._device_copies: dict[Tensor, Tensor] = {}  # from the recomputation, for the update
        self._open_uses: Counter[Tensor] = Counter()
        self._position = -1

    @contextmanager
    def micro_batch(self) -> Iterator[None]:
        self._position = -1
        if self._order:
            self._prefetch(self._order[0])
        try:
            yield
        finally:
            self._drop_prefetched()
            self._device_copies.clear()
            self._open_uses.clear()

    def _drop_prefetched(self) -> None:
        for _, event in self._coming.values():
            self.backend.wait(event)
        self._coming.clear()

    def _prefetch(self, block: Block) -> None:
        copies = {p: tracer.label(self.backend.empty_like(p), "parameters") for p in self._weights[block]}
        with torch.no_grad(), self.backend.stream("weights", after=self.backend.record_event()):
            for parameter, copy in copies.items():
                copy.copy_(parameter, non_blocking=True)
            self._coming[block] = copies, self.backend.record_event()

    def _arrive(self, block: Block, backward: bool) -> dict[Tensor, Tensor]:
        if block not in self._coming:
            self._drop_prefetched()  # the order was not the traced one
            self._prefetch(block)
        copies, event = self._coming.pop(block)
        self.backend.wait(event)
        places = [index for index, other in enumerate(self._order) if other == block]
        if places:
            expected = self._position + (0 if backward else 1)
            here = min(places, key=lambda place: abs(place - expected))
            self._position = here - 1 if backward else here
            following = here - 1 if backward else here + 1
            if 0 <= following < len(self._order):
                self._prefetch(self._order[following])
        return copies

    def run(self, block: Block, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        backward = _torch.in_backward()
        copies = self._arrive(block, backward)
        if not backward:
            self._trim(0)
        for parameter, copy in copies.items():
            if parameter.requires_grad and torch.is_grad_enabled():
                if not backward:
                    self._open_uses[parameter] += 1
                elif self._updates(parameter):
                    self._device_copies[parameter] = copy
                anchor = torch.empty(0, device=copy.device, requires_grad=True)
                copies[parameter] = _Visit.apply(anchor, [copy], weakly(_Streamer._receive, self, parameter))
        for table, name, parameter in self._homes[block]:
            table[name] = copies[parameter]
        on_host = [(tensor, tensor.data) for tensor, _ in self._pointed[block]]
        for tensor, part in self._pointed[block]:
            tensor.data = copies[part]
        try:
            return forward(*args, **kwargs)
        finally:
            for table, name, parameter in self._homes[block]:
                table[name] = parameter
            for tensor, data in on_host:
                tensor.data = data

    def _updates(self, parameter: Tensor) -> bool:
        return self.hooks.progress.final_backward and parameter in self.hooks.update.early

    def _trim(self, limit: int | None = None) -> None:
        if (updater := self.hooks.progress.updater) is not None:
            updater.in_flight.trim(updater.backlog_bytes if limit is None else limit)

    def _receive(self, parameter: Tensor, gradient: Tensor) -> None:
        backend, updater = self.backend, self.hooks.progress.updater
        assert updater is not None
        self._open_uses[parameter] -= 1
        if gradient.stride() != parameter.stride():
            gradient = backend.empty_like(parameter).copy_(gradient)
        if parameter in self.hooks.host_gradients.parameters:
            self.hooks.host_gradients.add(parameter, tracer.label(gradient, "gradients"), updater)
            return
        if parameter.grad is not None:
            backend.wait(self._saved.get(parameter))
            gradient = backend.empty_like(parameter).copy_(parameter.grad, non_blocking=True).add_(gradient)
        tracer.label(gradient, "gradients")
        if self._updates(parameter) and not self._open_uses[parameter]:
            updater.take(parameter, gradient, self._device_copies.pop(parameter, None))
            return
        self._device_copies.pop(parameter, None)
        if parameter not in self._host_gradients:
            self._host_gradients[parameter] = backend.host_like(parameter)
        parameter.grad = self._host_gradients[parameter]
        with backend.stream("download", after=backend.record_event()):
            parameter.grad.copy_(gradient, non_blocking=True)
            self._saved[parameter] = backend.record_event()
        updater.in_flight.hold(gradient, size_of(gradient), [self._saved[parameter]])
        self._trim()


class _Visit(torch.autograd.Function):
    """The device's copy of a weight. Its gradient goes to `receive`, not to the weight on the host."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, copy: list[Tensor], receive: Any) -> Tensor:
        ctx.receive = receive
        return copy[0].detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.receive(gradient)
        return None, None, None
