"""Compute one tile of a region from its recorded operators."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.runtime.generators import RandomState, torch_generators
from leanstep.strategies.tiling import rules
from leanstep.strategies.tiling.loops import Evaluate, Loop, Output
from leanstep.strategies.tiling.operations import Axis, Operation, Slicing, Tile
from leanstep.strategies.tiling.partition import Entry, Stage

Port = tuple[int, Axis | None]  # an entry, whole or in tiles
_SEED_STEP = 0x9E3779B1  # between tiles. The CPU's generator uses only a seed's low 32 bits.
_STRETCH = 2**32
# The gradients of these need no value of the result. The first need none of their real inputs either.
_LINEAR = rules.RESHAPES | {"add", "sub", "neg", "sum", "mean", "cat", "clone", "_to_copy", "expand", "slice"}
_LINEAR |= {"t", "transpose", "permute", "scatter_add", "index_add"}
_PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm", "mul"})
_WORTH_SKIPPING = _PRODUCTS | {"add", "scatter_add", "index_add"}


class _Instruction(NamedTuple):
    result: Port
    entry: Entry
    operation: Operation
    slicing: Slicing
    sources: list[Port | None]


class _Step(NamedTuple):
    instruction: _Instruction
    result: int  # a place among the values of one tile, as the next two are
    sources: list[int]
    finished: list[int]
    is_skipped: bool


def new_seed(device: torch.device) -> int:
    """On a card, a stretch of the generator's own sequence: a CUDA graph would keep a seed for good."""
    if device.type != "cuda":
        with _torch.unobserved():
            return int(torch.randint(2**62, (), device="cpu"))
    generator = _torch.default_generator(device)
    offset = _torch.philox_offset(generator)
    _torch.set_philox_offset(generator, offset + _STRETCH)
    return offset


def _reseed(generator: torch.Generator, seed: int, tile: int) -> None:
    if generator.device.type == "cuda":
        _torch.set_philox_offset(generator, seed + (_SEED_STEP << 12) * tile)
    else:
        generator.manual_seed(seed + _SEED_STEP * tile)


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Draws inside depend on the seed alone, and leave the generator as it was."""
    if seed is None:
        yield
        return
    generator = torch_generators(device)[-1]
    state = RandomState([generator])
    _reseed(generator, seed, 0)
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


class Program:
    """A region's operators, in order."""

    def __init__(self, stage: Stage, entries: Sequence[Entry]) -> None:
        self._instructions = []
        for port, slicing in stage.parts.items():
            entry = entries[port[0]]
            assert entry.operation is not None
            sources: list[Port | None] = list(zip(entry.inputs, slicing.axes, strict=True))
            if slicing.base is not None:
                sources[slicing.base] = None
            self._instructions.append(_Instruction(port, entry, entry.operation, slicing, sources))
        made = {instruction.result: instruction for instruction in self._instructions}
        read = (source for instruction in self._instructions for source in instruction.sources)
        self.ports = [port for port in dict.fromkeys(read) if port is not None and port not in made]
        self.outputs = [made[output] for output in stage.outputs]
        self.places = {port: place for place, port in enumerate([*self.ports, *made, None])}
        self.stage, self.steps = stage, lru_cache(maxsize=None)(self._steps)

    def loop(self, seeds: dict[int, int], device: torch.device) -> Loop:
        outputs = [
            Output(entry.layout, None if slicing.combine else axis, slicing.combine, not any(flows))
            for (_, axis), entry, _, slicing, _ in self.outputs
            for flows in [entry.gradients[slicing.base is not None :]]
        ]
        rows, size = self.stage.rows, self.stage.rows_per_tile
        tiles = [Tile(start, min(size, rows - start), rows) for start in range(0, rows, size)]
        region = Region(self, seeds, device)
        return Loop(region, [axis for _, axis in self.ports], outputs, tiles, device, region)

    def _steps(self, outputs: tuple[int, ...], values: bool) -> list[_Step]:
        """What these outputs need. Each tensor is freed after its last use.

        For the graph alone, an operator whose result no gradient reads leaves out its kernel.
        """
        needed: set[Port | None] = {self.outputs[output].result for output in outputs}
        read, steps, places = set(needed) if values else set(), [], self.places
        for instruction in reversed(self._instructions):
            port, entry, operation, _, sources = instruction
            if port not in needed:
                continue
            is_unread = port not in read and operation.name in _LINEAR | _PRODUCTS
            for slot, (source, layout) in enumerate(zip(sources, operation.inputs, strict=True)):
                others = entry.gradients[:slot] + entry.gradients[slot + 1 :]
                is_factor = operation.name in _PRODUCTS and any(others)
                if not is_unread or is_factor or not layout.dtype.is_floating_point:
                    read.add(source)
            finished = [places[source] for source in set(sources) - needed]
            is_skipped = is_unread and operation.name in _WORTH_SKIPPING
            steps.append(_Step(instruction, places[port], [places[s] for s in sources], finished, is_skipped))
            needed.update(sources)
        return steps[::-1]


@dataclass(frozen=True, eq=False)
class Region:
    """A program, with the seeds of its random operators in this step."""

    program: Program
    seeds: dict[int, int]
    device: torch.device

    def evaluator(self, outputs: tuple[int, ...], *, values: bool) -> Evaluate:
        program = self.program
        steps, generator = program.steps(outputs, values), torch_generators(self.device)[-1]
        wanted = [program.places[program.outputs[output].result] for output in outputs]

        def evaluate(inputs: list[Tensor], tile: Tile) -> list[Tensor]:
            held: list[Any] = [*inputs, *[None] * (len(program.places) - len(inputs))]
            number, has_graph = tile.start // program.stage.rows_per_tile, not values
            with seeded(0 if self.seeds else None, self.device):
                for instruction, result, sources, finished, is_skipped in steps:
                    tensors = [held[source] for source in sources]
                    if has_graph and not all(instruction.entry.gradients):
                        tensors = with_gradients(tensors, instruction.entry.gradients)
                    if instruction.result[0] in self.seeds:
                        _reseed(generator, self.seeds[instruction.result[0]], number)
                    held[result] = (_graph_of if is_skipped else _result_of)(instruction, tensors, tile)
                    for source in finished:
                        held[source] = None
            return [held[place] for place in wanted]

        return evaluate


def _result_of(instruction: _Instruction, tensors: list[Tensor], tile: Tile) -> Tensor:
    if instruction.slicing.run is not None:
        return instruction.slicing.run(tensors, tile)
    return instruction.operation.result(instruction.entry.output, tensors)


def _graph_of(instruction: _Instruction, tensors: list[Tensor], tile: Tile) -> Tensor:
    (shape, _, dtype), axis = instruction.entry.layout, instruction.result[1]
    assert axis is not None
    with _WithoutKernel(instruction.operation.op, axis.shape_of(shape, tile), dtype):
        return _result_of(instruction, tensors, tile)


class _WithoutKernel(_torch.TorchDispatchMode):
    """Below autograd, which records the operator as usual, it answers with zeros that take no memory."""

    def __init__(self, op: Any, shape: list[int], dtype: torch.dtype) -> None:
        super().__init__()
        self._op, self._shape, self._dtype = op, shape, dtype

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not self._op:
            return op(*args, **kwargs or {})
        like = next((x for x in args if isinstance(x, Tensor) and x.dim()), args[0])
        return like.new_zeros((), dtype=self._dtype).expand(self._shape)
