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
from leanstep.runtime.hooks import Hooks
from leanstep.strategies.recomputation.blocks import is_recomputed
from leanstep.strategies.tiling.deferred import deferred_in
from leanstep.strategies.tiling.scope import Scope, Tiler, settled


def wrap_blocks(hooks: Hooks, tiler: Tiler, compiled: Collection[Block], *, across: bool) -> None:
    """With `across`, a block whose input is put off joins the region, in place of its other wrappers."""
    units = hooks.reducer.units if isinstance(hooks.reducer, ShardedRanks) else ()
    sharded = {Block(unit.name, unit.module) for unit in units if unit.module is not None}
    for block in {*hooks.wrappers, *sharded}:
        wrappers = hooks.wrappers.setdefault(block, [])
        weights = (p for module in block.modules() for p in module.parameters(recurse=False))
        moves = block in sharded or not hooks.placement.weights_on_host.isdisjoint(weights)
        is_closed = moves or block in compiled or is_recomputed(hooks, block)
        edges = _Edges(tiler, is_closed=is_closed, can_join=across and not moves)
        if block in compiled:
            wrappers[:1] = [edges.remember, wrappers[0], lambda forward: partial(_without_scope, forward)]
        else:
            wrappers[:0] = [edges.remember, edges.inner]
        wrappers.append(edges.outer)


class _Edges:
    """The innermost and the outermost wrapper of one block."""

    def __init__(self, tiler: Tiler, *, is_closed: bool, can_join: bool) -> None:
        self._tiler, self._is_closed, self._can_join = tiler, is_closed, can_join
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
            if self._can_join and _continues_region(trees.tensors_in((args, kwargs))):
                return self._bare(*args, **kwargs)
            if self._is_closed:
                args, kwargs = settled((args, kwargs))
            return forward(*args, **kwargs)

        return run


def _continues_region(inputs: list[Tensor]) -> bool:
    """Whether one is put off, or all come from the batch, so that the region may begin here."""
    return any(t.value() is None for t in deferred_in(inputs)) or not any(t.requires_grad for t in inputs)


def _without_scope(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    with _torch.function_mode_lifted(lambda mode: isinstance(mode, Scope)):
        return forward(*args, **kwargs)
