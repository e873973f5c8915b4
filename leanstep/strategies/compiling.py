"""Compile the repeated blocks, which share one compilation, and the sliced loss's kernels."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Self

from leanstep.analysis.analysis import Analysis
from leanstep.core import tracer
from leanstep.core.figures import Numerics
from leanstep.core.resources import Resource
from leanstep.runtime.blocks import Block, Forward
from leanstep.runtime.hooks import Hooks, Layer
from leanstep.runtime.normalisers import unwatched
from leanstep.runtime.snapshot import Effects
from leanstep.strategies.base import Declined, Strategy, counted
from leanstep.strategies.compiled_blocks import Compiler
from leanstep.strategies.compiled_memory import as_if_compiled


@dataclass(frozen=True)
class Compile(Strategy):
    """torch's regional compilation. It costs a compilation at the start, and one for each new shape."""

    name = "compile"
    role = "fixed"
    claims = frozenset({Resource.OPERATORS})
    layer = Layer.MODEL
    touches_gradients = False  # each kind of block is compared on its first real call instead

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        if not analysis.compiles:
            raise Declined("It takes compile=True.")
        if not compiled_blocks(analysis):
            raise Declined("The model has no repeated block to compile.")
        return [[cls()]]

    def apply(self, hooks: Hooks, analysis: Analysis) -> None:
        compiler = Compiler(hooks, self.name)

        def wrap(block: Block, effects: Effects | None, forward: Forward) -> Forward:
            compiled, simulated = compiler.wrap(block, effects, forward), partial(as_if_compiled, forward)
            return unwatched(
                lambda *a, **k: (simulated if tracer.simulated() else compiled)(*a, **k), always=True
            )

        for block in compiled_blocks(analysis):
            if analysis.reduces_to_scalar(block) and (
                Resource.BATCH in hooks.claims or hooks.reducer.count > 1
            ):
                hooks.wrap(block, lambda forward: forward)  # the split needs counts that compiling would hide
                continue
            effects = analysis.effects(block)
            can_repeat = analysis.options.verify and analysis.ranks == 1 and not effects.inputs
            can_repeat &= not (analysis.profile.has_backward_hooks or analysis.partitioner.obstacle(block))
            hooks.wrap(block, partial(wrap, block, effects if can_repeat else None))
        hooks.around_step.append(_noted)

    def describe(self, analysis: Analysis) -> str:
        blocks = counted(len(compiled_blocks(analysis)), "repeated block")
        return f"Compiles {blocks}, whose fused kernels round less often. Its figures are estimates."

    def numerics(self, analysis: Analysis) -> Numerics:
        return "other_random_draws" if analysis.profile.draws_random else "reordered_sums"


def compiled_blocks(analysis: Analysis) -> list[Block]:
    modules = [block for block in analysis.blocks if block.span is None and any(block.module.children())]
    kinds = Counter(type(block.module) for block in modules)
    return [block for block in modules if kinds[type(block.module)] > 1]


@contextmanager
def _noted() -> Iterator[None]:
    tracer.note("fused")
    yield
