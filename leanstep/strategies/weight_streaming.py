"""Keep blocks' weights, gradients and optimizer state on the host. They visit the device in turn."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from leanstep import marks
from leanstep.engine import internals
from leanstep.engine.blocks import Block, Forward
from leanstep.engine.device import Token, size_of
from leanstep.engine.recompute import Recomputation
from leanstep.engine.step import Step
from leanstep.engine.weak import weakly
from leanstep.plans import Plan
from leanstep.strategies.base import Declined, Strategy, counted, require_host, require_slices
from leanstep.survey.survey import Survey
from leanstep.units import format_size

_GOLDEN = (5**0.5 - 1) / 2
_SMALLEST_SHARE = 0.01  # of a block's weights: norms and biases stay on the device


@dataclass(frozen=True)
class WeightStreaming(Strategy):
    name = "weight_streaming"
    role = "dial"
    layer = 2
    helps_evaluation = True
    places_state = True
    reluctance = 1.1  # the model is no longer on the device between steps

    blocks: list[str] | None = None  # None: every block that is found
    prefetch: bool = True

    @classmethod
    def ladders(cls, survey: Survey) -> Sequence[Sequence[Self]]:
        require_host(survey)
        blocks = survey.fact(_blocks)
        if not blocks:
            raise Declined("No block has weights that only it uses.")
        if any(p.requires_grad for block in blocks for p in _weights(block, survey)):
            require_slices(survey)
        # Spread out, so that a resident block's arithmetic hides the next one's upload.
        order = sorted(range(len(blocks)), key=lambda index: (index + 1) * _GOLDEN % 1)
        rungs = [cls([blocks[i].name for i in sorted(order[:count])]) for count in range(1, len(blocks) + 1)]
        return [[*rungs, replace(rungs[-1], prefetch=False)]]

    def _chosen(self, survey: Survey) -> list[Block]:
        return survey.fact(_blocks) if self.blocks is None else list(map(survey.block, self.blocks))

    def reach(self, survey: Survey) -> float:
        sizes = [sum(map(size_of, _weights(block, survey))) for block in self._chosen(survey)]
        return sum(sizes) + (0 if self.prefetch else max(sizes, default=0))

    def conflict(self, plan: Plan, survey: Survey) -> str:
        if survey.ranks > 1:
            return "gradients on the host cannot be reduced across ranks"
        return next(filter(None, map(survey.partitioner.obstacle, self._chosen(survey))), "")

    def apply(self, step: Step, survey: Survey) -> None:
        blocks = self._chosen(survey)
        weights = {block: _weights(block, survey) for block in blocks}
        calls = sorted(
            (call.start, i) for i, block in enumerate(blocks) for call in survey.partitioner.calls_of(block)
        )
        streamer = _Streamer(step, weights, [blocks[i] for _, i in calls] if self.prefetch else [])
        step.around_piece.append(streamer.piece)
        # Backward needs the weights again, and recomputing is what lets them go in between.
        recomputation = Recomputation(step, self.name)
        for block in blocks:
            step.wrap(block, lambda forward, block=block: partial(streamer.run, block, forward))  # type: ignore[misc]
            recomputation.add(block, survey.effects(block))
            step.weights_on_host.update(weights[block])
        if any(p.requires_grad for p in step.weights_on_host):
            require_slices(survey)
            step.update.in_parts = True

    def describe(self, survey: Survey) -> str:
        blocks = self._chosen(survey)
        size = sum(size_of(p) for block in blocks for p in _weights(block, survey))
        return (
            f"Keeps {format_size(size)} of weights on the host, with their optimizer state, "
            f"and recomputes those {counted(len(blocks), 'block')}."
        )

    def halves(self) -> Sequence[Self]:
        blocks = self.blocks or []
        middle = len(blocks) // 2
        return [replace(self, blocks=half) for half in (blocks[:middle], blocks[middle:])] if middle else []


def _blocks(survey: Survey) -> list[Block]:
    return survey.partitioner.weight_blocks()


def _weights(block: Block, survey: Survey) -> list[Tensor]:
    own = [p for p in survey.partitioner.own_weights(block) if type(p) is torch.nn.Parameter]
    own = [p for p in own if p not in survey.seen.hooked]  # the hooks would not fire
    total = sum(map(size_of, own))
    return [p for p in own if p.dim() and size_of(p) >= total * _SMALLEST_SHARE]


class _Streamer:
    def __init__(self, step: Step, weights: dict[Block, list[Tensor]], order: list[Block]) -> None:
        self.step, self.device, self._weights, self._order = step, step.device, weights, order
        self._homes = {
            block: [
                (internals.own_parameters(module), name, parameter)
                for module in block.modules()
                for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
                if any(parameter is weight for weight in weights[block])
            ]
            for block in weights
        }
        self._host_gradients: dict[Tensor, Tensor] = {}
        self._saved: dict[Tensor, Token] = {}  # when each host gradient has arrived
        self._coming: dict[Block, tuple[dict[Tensor, Tensor], Token]] = {}
        self._visitors: dict[Tensor, Tensor] = {}  # from the recomputation, for the update
        self._open_uses: Counter[Tensor] = Counter()
        self._position = -1

    @contextmanager
    def piece(self) -> Iterator[None]:
        self._position = -1
        if self._order:
            self._prefetch(self._order[0])
        try:
            yield
        finally:
            self._drop_prefetched()
            self._visitors.clear()
            self._open_uses.clear()

    def _drop_prefetched(self) -> None:
        for _, token in self._coming.values():
            self.device.wait(token)
        self._coming.clear()

    def _prefetch(self, block: Block) -> None:
        copies = {p: marks.label(self.device.empty_like(p), "parameters") for p in self._weights[block]}
        with torch.no_grad(), self.device.lane("weights", after=self.device.signal()):
            for parameter, copy in copies.items():
                copy.copy_(parameter, non_blocking=True)
            self._coming[block] = copies, self.device.signal()

    def _arrive(self, block: Block, backward: bool) -> dict[Tensor, Tensor]:
        if block not in self._coming:
            self._drop_prefetched()  # the order was not the traced one
            self._prefetch(block)
        copies, token = self._coming.pop(block)
        self.device.wait(token)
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
        backward = internals.in_backward()
        copies = self._arrive(block, backward)
        if not backward:
            self._trim(0)
        for parameter, copy in copies.items():
            if parameter.requires_grad and torch.is_grad_enabled():
                if not backward:
                    self._open_uses[parameter] += 1
                elif self._updates(parameter):
                    self._visitors[parameter] = copy
                anchor = torch.empty(0, device=copy.device, requires_grad=True)
                copies[parameter] = _Visit.apply(anchor, [copy], weakly(_Streamer._receive, self, parameter))
        for table, name, parameter in self._homes[block]:
            table[name] = copies[parameter]
        try:
            return forward(*args, **kwargs)
        finally:
            for table, name, parameter in self._homes[block]:
                table[name] = parameter

    def _updates(self, parameter: Tensor) -> bool:
        return self.step.final_backward and parameter in self.step.updated_early

    def _trim(self, limit: int | None = None) -> None:
        if (updater := self.step.updater) is not None:
            updater.in_flight.trim(updater.backlog_bytes if limit is None else limit)

    def _receive(self, parameter: Tensor, gradient: Tensor) -> None:
        device, updater = self.device, self.step.updater
        assert updater is not None
        self._open_uses[parameter] -= 1
        if gradient.stride() != parameter.stride():
            gradient = device.empty_like(parameter).copy_(gradient)
        if parameter.grad is not None:
            device.wait(self._saved.get(parameter))
            gradient = device.empty_like(parameter).copy_(parameter.grad, non_blocking=True).add_(gradient)
        marks.label(gradient, "gradients")
        if self._updates(parameter) and not self._open_uses[parameter]:
            updater.take(parameter, gradient, self._visitors.pop(parameter, None))
            return
        self._visitors.pop(parameter, None)
        if parameter not in self._host_gradients:
            self._host_gradients[parameter] = device.host_like(parameter)
        parameter.grad = self._host_gradients[parameter]
        with device.lane("download", after=device.signal()):
            parameter.grad.copy_(gradient, non_blocking=True)
            self._saved[parameter] = device.signal()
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
