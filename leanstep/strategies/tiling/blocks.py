"""Fit tiling in with the strategies that wrap blocks.

A block that is recomputed, streamed or sharded gets ordinary tensors and returns ordinary tensors.
Its own operators are tiled in a scope of their own, which a recomputation opens again.
"""

from collections.abc import Collection
from functools import partial
from typing import Any

from torch import Tensor

from leanstep import _torch
from leanstep.core import trees
from leanstep.distributed.units import ShardedRanks
from leanstep.runtime.blocks import Block, Forward
from leanstep.runtime.hooks import Hooks, Layer
from leanstep.strategies.recomputation.blocks import is_recomputed
from leanstep.strategies.tiling.deferred import deferred_in
from leanstep.strategies.tiling.scope import Scope, Tiler, settled

WIDENING = 4  # a block whose output is this many times its input ends in something like a head


def wrap_blocks(
    hooks: Hooks,
    tiler: Tiler,
    blocks: Collection[Block],
    heads: Collection[Block],
    compiled: Collection[Block],
    *,
    across: bool,
) -> None:
    """A region ends with each of the model's `blocks`, unless it goes `across` them.

    Where it goes on, a block whose input is put off joins it, and is neither recomputed nor offloaded.
    Nor are the `heads`, which would otherwise return their wide results whole.
    """
    units = hooks.reducer.units if isinstance(hooks.reducer, ShardedRanks) else ()
    sharded = {Block(unit.name, unit.module) for unit in units if unit.module is not None}
    for block in {*hooks.wrappers, *sharded, *(() if across else blocks)}:
        wrappers = hooks.wrappers.setdefault(block, [])
        own = sum(hooks.layers[wrapper] < Layer.WEIGHTS for wrapper in wrappers)  # these change what runs
        weights = (p for module in block.modules() for p in module.parameters(recurse=False))
        moves = block in sharded or not hooks.placement.weights_on_host.isdisjoint(weights)
        if block in heads and not moves and block not in compiled:
            del wrappers[own:]
            continue
        is_closed = moves or block in compiled or is_recomputed(hooks, block)
        can_join = (across or not (block in blocks or block in compiled)) and not moves
        edges = _Edges(tiler, is_closed=is_closed, can_join=can_join, is_part=not across)
        if block in compiled:
            wrappers[:1] = [edges.remember, wrappers[0], lambda forward: partial(_without_scope, forward)]
        else:
            wrappers[:own] = [*wrappers[:own], edges.remember, edges.inner]
        wrappers.append(edges.outer)
        if block in blocks and not (across or is_closed):
            wrappers.append(lambda forward: partial(_ending_regions, forward))


class _Edges:
    """The wrappers inside and around those that recompute, move or offload one block."""

    def __init__(self, tiler: Tiler, *, is_closed: bool, can_join: bool, is_part: bool) -> None:
        self._tiler, self._is_closed, self._can_join = tiler, is_closed, can_join
        self._is_part = is_part
        self._bare: Forward

    def remember(self, forward: Forward) -> Forward:
        self._bare = forward
        return forward

    def inner(self, forward: Forward) -> Forward:
        def run(*args: Any, **kwargs: Any) -> Any:
            around = self._tiler.innermost
            if not self._is_closed and around and around.graph.hooks == _torch.saved_tensor_hooks():
                return forward(*args, **kwargs)
            args, kwargs = settled((args, kwargs))
            with self._tiler.scope() as scope:
                return scope.finish(forward(*args, **kwargs))

        return run

    def outer(self, forward: Forward) -> Forward:
        def run(*args: Any, **kwargs: Any) -> Any:
            if self._can_join and self._continues_region(trees.tensors_in((args, kwargs))):
                return self._bare(*args, **kwargs)
            if self._is_closed:
                args, kwargs = settled((args, kwargs))
            return forward(*args, **kwargs)

        return run

    def _continues_region(self, inputs: list[Tensor]) -> bool:
        """Whether one is put off, or all come from the batch, so that the region may begin here."""
        is_first = not (self._is_part or any(tensor.requires_grad for tensor in inputs))
        return is_first or any(tensor.value() is None for tensor in deferred_in(inputs))


def _ending_regions(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """As if the block were recomputed, so that regions are alike whichever blocks are."""
    result = forward(*args, **kwargs)
    largest_in, largest_out = (
        max((t.numel() for t in trees.tensors_in(side) if t.is_floating_point()), default=0)
        for side in ((args, kwargs), result)
    )
    return settled(result) if largest_out < WIDENING * largest_in else result


def _without_scope(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    with _torch.function_mode_lifted(lambda mode: isinstance(mode, Scope)):
        return forward(*args, **kwargs)
