"""Run a region tile by tile without a graph, and redo each tile with one in backward.

This is GradCache's method, and that of tiled MLPs and chunked losses, for any recorded operators.
It costs one more forward pass of the region. Each input's gradient is handed over once.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.core import tracer
from leanstep.runtime.generators import RandomState, torch_generators
from leanstep.strategies.tiling.operations import Axis, Slicing, Tile
from leanstep.strategies.tiling.partition import Entry, Stage

Port = tuple[int, Axis | None]  # an entry that the region reads, whole or in tiles
_SEED_STEP = 0x9E3779B1  # between tiles. The CPU's generator uses only a seed's low 32 bits.


class _Instruction(NamedTuple):
    result: Port
    entry: Entry
    slicing: Slicing
    sources: list[Port | None]
    seed: int | None


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Draws inside depend on the seed alone, and leave the generator as it was."""
    if seed is None:
        yield
        return
    generator = torch_generators(device)[-1]
    state = RandomState([generator])
    generator.manual_seed(seed)
    try:
        yield
    finally:
        state.restore()


def with_gradients(tensors: Iterable[Any], gradients: Iterable[bool]) -> list[Any]:
    """Detached where the recorded call took no gradient."""
    return [
        tensor if wanted or tensor is None or not tensor.requires_grad else tensor.detach()
        for tensor, wanted in zip(tensors, gradients, strict=True)
    ]


class Region:
    """It holds no tensor: autograd keeps its inputs, so that recomputation and offloading reach them."""

    def __init__(self, stage: Stage, entries: Sequence[Entry], seeds: dict[int, int], device: Any) -> None:
        self._device, self._instructions = device, []
        for (number, axis), slicing in stage.parts.items():
            entry = entries[number]
            sources: list[Port | None] = list(zip(entry.inputs, slicing.axes, strict=True))
            if slicing.base is not None:
                sources[slicing.base] = None
            self._instructions.append(
                _Instruction((number, axis), entry, slicing, sources, seeds.get(number))
            )
        made = {instruction.result: instruction for instruction in self._instructions}
        read = (source for instruction in self._instructions for source in instruction.sources)
        self.ports = [port for port in dict.fromkeys(read) if port is not None and port not in made]
        self.outputs = [made[output] for output in stage.outputs]
        rows, size = stage.rows, stage.rows_per_tile
        self._tiles = [Tile(start, min(size, rows - start), rows) for start in range(0, rows, size)]

    def run(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        # The graph comes first. A recomputation that only wants the inputs saved stops there.
        results = _Tiled.apply(self, *inputs)
        with torch.no_grad():
            self._fill([result.data for result in results], inputs)
        return results

    def empty_results(self) -> tuple[Tensor, ...]:
        return tuple(output.entry.layout.empty(self._device) for output in self.outputs)

    def _fill(self, results: list[Tensor], inputs: Sequence[Tensor]) -> None:
        evaluate = self._program(self.outputs)
        totals: dict[int, Tensor] = {}
        for tile in tracer.alike(self._tiles):
            for place, part in enumerate(evaluate(self._tiles_of(inputs, tile), tile)):
                output = self.outputs[place]
                if output.slicing.combine is None:
                    window = _axis(output).window(results[place], tile)
                    window.copy_(part.reshape(window.shape))
                elif place in totals:
                    output.slicing.combine(totals[place], part, out=totals[place])
                else:
                    is_wide = _wide(part.dtype) == results[place].dtype
                    totals[place] = (
                        results[place].copy_(part) if is_wide else part.to(_wide(part.dtype), copy=True)
                    )
            del part
        for place, total in totals.items():
            if total is not results[place]:
                results[place].copy_(total)

    def _tiles_of(self, inputs: Sequence[Tensor], tile: Tile) -> list[Tensor]:
        return [
            axis.take(tensor, tile) if axis else tensor
            for (_, axis), tensor in zip(self.ports, inputs, strict=True)
        ]

    def _program(self, outputs: list[_Instruction]) -> Callable[[list[Tensor], Tile], list[Tensor]]:
        """A function that computes one tile of these outputs, and frees each tensor after its last use."""
        needed: set[Port | None] = {output.result for output in outputs}
        steps = []
        for instruction in reversed(self._instructions):
            if instruction.result in needed:
                steps.append((instruction, set(instruction.sources) - needed - {None}))
                needed.update(instruction.sources)

        def evaluate(inputs: list[Tensor], tile: Tile) -> list[Tensor]:
            values: dict[Any, Any] = dict(zip(self.ports, inputs, strict=True))
            for instruction, finished in reversed(steps):
                values[instruction.result] = self._execute(instruction, values, tile)
                for source in finished:
                    del values[source]
            return [values[output.result] for output in outputs]

        return evaluate

    def _execute(self, instruction: _Instruction, values: dict[Any, Tensor], tile: Tile) -> Tensor:
        _, entry, slicing, sources, seed = instruction
        assert entry.operation is not None
        tensors = with_gradients(map(values.get, sources), entry.gradients)
        if seed is None:
            return (
                slicing.run(tensors, tile) if slicing.run else entry.operation.result(entry.output, tensors)
            )
        with seeded(seed + _SEED_STEP * (tile.start // self._tiles[0].rows), self._device):
            return (
                slicing.run(tensors, tile) if slicing.run else entry.operation.result(entry.output, tensors)
            )

    def gradients(
        self, inputs: Sequence[Tensor], wanted: Sequence[bool], upstream: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        given = [(o, g) for o, g in zip(self.outputs, upstream, strict=True) if g is not None]
        evaluate = self._program([output for output, _ in given])
        places = [place for place, wants in enumerate(wanted) if wants]
        totals: list[Tensor | None] = [None] * len(inputs)
        again = torch.is_grad_enabled()  # the gradient will itself be differentiated
        for tile in tracer.alike(self._tiles) if given else ():
            with torch.enable_grad():
                parts = [
                    part.view_as(part) if again and wants else part.detach().requires_grad_(wants)
                    for part, wants in zip(self._tiles_of(inputs, tile), wanted, strict=True)
                ]
                results = evaluate(parts, tile)
            slopes = [
                (g if output.slicing.combine else _axis(output).take(g, tile)).to(result.dtype)
                for (output, g), result in zip(given, results, strict=True)
            ]
            found = list(
                torch.autograd.grad(
                    results, [parts[place] for place in places], slopes, create_graph=again, allow_unused=True
                )
            )
            del results, slopes, parts
            for place in reversed(places):
                totals[place] = self._added(totals[place], found.pop(), inputs[place], place, tile)
        for place, tensor in enumerate(inputs):
            if (total := totals[place]) is not None:
                totals[place] = total.to(tensor.dtype)
        return totals

    def _added(
        self, total: Tensor | None, part: Tensor | None, whole: Tensor, place: int, tile: Tile
    ) -> Tensor | None:
        if part is None:
            return total
        axis = self.ports[place][1]
        if total is None:
            total = torch.zeros_like(whole, dtype=whole.dtype if axis else _wide(whole.dtype))
        if axis is None:
            return total.add_(part)
        window = axis.window(total, tile)
        window.copy_(part.reshape(window.shape))
        return total


def _axis(output: _Instruction) -> Axis:
    assert output.result[1] is not None
    return output.result[1]


def _wide(dtype: torch.dtype) -> torch.dtype:
    """For a sum over many tiles."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, region: Region, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.region = region
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        results = region.empty_results()
        constant = [
            not any(output.entry.gradients[output.slicing.base is not None :]) for output in region.outputs
        ]
        ctx.mark_non_differentiable(
            *(result for result, is_so in zip(results, constant, strict=True) if is_so)
        )
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        with _torch.no_function_modes(), _torch.no_autocast():
            return None, *ctx.region.gradients(inputs, ctx.needs_input_grad[1:], upstream)
