"""Run a function tile by tile without a graph, and redo each tile with one in backward.

This is GradCache's method, and that of tiled MLPs and chunked losses, for any function. It costs one more
forward pass. The gradient is such a loop too, so that a second derivative holds only one tile as well.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.core import tracer
from leanstep.strategies.tiling.operations import Axis, Layout, Tile

Evaluate = Callable[[list[Tensor], Tile], Sequence[Tensor | None]]


class Function(Protocol):
    def evaluator(self, outputs: tuple[int, ...], *, values: bool) -> Evaluate:
        """For one tile of these outputs. Without `values`, only their autograd graph has to be right."""


class Output(NamedTuple):
    layout: Layout
    axis: Axis | None  # None if the tiles are partial results
    combine: Callable[..., Tensor] | None
    is_constant: bool = False


@dataclass(frozen=True)
class Loop:
    """It holds no tensor: autograd keeps its inputs, so that recomputation and offloading reach them."""

    function: Function
    axes: Sequence[Axis | None]  # for each input; None if every tile reads all of it
    outputs: Sequence[Output]
    tiles: Sequence[Tile]
    device: torch.device
    origin: Any  # tells an observer which loops belong together

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor | None]:
        """None stands for an output that no tile gave."""
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)):
            with torch.no_grad():
                return self._fill(inputs, [None] * len(self.outputs))
        # The graph comes first. A recomputation that only wants the inputs saved stops there.
        results = _Tiled.apply(self, *inputs)
        with torch.no_grad():
            filled = self._fill(inputs, [result.data for result in results])
        return [None if data is None else result for result, data in zip(results, filled, strict=True)]

    def _fill(self, inputs: Sequence[Tensor], results: list[Tensor | None]) -> list[Tensor | None]:
        evaluate = self.function.evaluator(tuple(range(len(self.outputs))), values=True)
        totals = list(map(self._total, self.outputs, results))
        begun = [False] * len(totals)
        for tile in self._each_tile(inputs):
            parts = [a.take(x, tile) if a else x for a, x in zip(self.axes, inputs, strict=True)]
            for place, part in enumerate(evaluate(parts, tile)):
                if part is not None:
                    _put(part, totals[place], self.outputs[place], tile, is_first=not begun[place])
                    begun[place] = True
            parts = part = None  # type: ignore[assignment]
        for place, output in reversed(list(enumerate(self.outputs))):
            total, result = totals.pop(), results[place]
            if not begun[place]:
                results[place] = None
            elif total is not result:
                results[place] = total.to(output.layout.dtype) if result is None else result.copy_(total)
        return results

    def _total(self, output: Output, result: Tensor | None) -> Tensor:
        """Where the tiles go. All are made before the first tile, so that each tile takes the same memory."""
        layout = output.layout
        if output.axis is None and layout.dtype.is_floating_point and layout.dtype.itemsize < 4:
            return layout._replace(dtype=torch.float32).empty(self.device)
        total = layout.empty(self.device) if result is None else result
        return total.zero_() if output.axis and output.axis.length > self.tiles[0].total else total

    def _each_tile(self, inputs: Sequence[Tensor]) -> Iterator[Tile]:
        if not tracer.simulated():
            yield from self.tiles
            return
        whole = [Layout.of(x) for a, x in zip(self.axes, inputs, strict=True) if a is None]
        summed = [output.layout for output in self.outputs if output.axis is None]
        tracer.note("tiles", (self.origin, self.tiles, whole, summed))
        tracer.note("loop", len(self.tiles))
        yield self.tiles[0]
        tracer.note("end loop")
        tracer.note("end tiles")

    def gradients(
        self, inputs: Sequence[Tensor], wanted: Sequence[bool], upstream: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        given = {place: slope for place, slope in enumerate(upstream) if slope is not None}
        places = [place for place, wants in enumerate(wanted) if wants]
        if not given:
            return [None] * len(inputs)
        loop = Loop(
            _Gradient(self.function, tuple(given), places),
            [*self.axes, *(self.outputs[place].axis for place in given)],
            [Output(Layout.of(inputs[place]), self.axes[place], torch.add) for place in places],
            self.tiles,
            self.device,
            self.origin,
        )
        found = dict(zip(places, loop.run([*inputs, *given.values()]), strict=True))
        return list(map(found.get, range(len(inputs))))


def _put(part: Tensor, total: Tensor, output: Output, tile: Tile, *, is_first: bool) -> None:
    if output.axis is not None:
        window = output.axis.window(total, tile)
        window.copy_(part.reshape(window.shape))
    elif is_first:
        total.copy_(part)
    else:
        assert output.combine is not None
        output.combine(total, part, out=total)


@dataclass(frozen=True)
class _Gradient:
    """Takes a function's inputs and then its outputs' gradients, and gives its inputs' gradients."""

    function: Function
    given: tuple[int, ...]  # the outputs that have one
    places: list[int]  # the inputs that want one

    def evaluator(self, outputs: tuple[int, ...], *, values: bool) -> Evaluate:
        forward = self.function.evaluator(self.given, values=False)
        places = [self.places[output] for output in outputs]

        def evaluate(tensors: list[Tensor], tile: Tile) -> Sequence[Tensor | None]:
            again = torch.is_grad_enabled()  # the gradient will itself be differentiated
            parts, slopes = tensors[: -len(self.given)], tensors[-len(self.given) :]
            parts = [x.detach() if x.requires_grad and not again else x for x in parts]
            for place in places:
                part = parts[place]
                parts[place] = part.view_as(part) if part.requires_grad else part.detach().requires_grad_()
            with torch.enable_grad():
                results = forward(parts, tile)
            tracer.note("tile redone")
            pairs = [
                (result, slope.to(result.dtype))
                for result, slope in zip(results, slopes, strict=True)
                if result is not None and result.requires_grad
            ]
            if not pairs:
                return [None] * len(places)
            results, seeds = zip(*pairs, strict=True)
            sources = [parts[place] for place in places]
            return torch.autograd.grad(results, sources, seeds, create_graph=again, allow_unused=True)

        return evaluate


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: Loop, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.loop = loop
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        results = tuple(output.layout.empty(loop.device) for output in loop.outputs)
        ctx.mark_non_differentiable(*(r for r, o in zip(results, loop.outputs, strict=True) if o.is_constant))
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        with _torch.no_function_modes(), _torch.no_autocast():
            return None, *ctx.loop.gradients(inputs, ctx.needs_input_grad[1:], upstream)
