"""Recompute blocks during backward, instead of keeping what they save."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

from leanstep.analysis.analysis import Analysis
from leanstep.core.resources import Resource
from leanstep.runtime.blocks import Block
from leanstep.runtime.generators import torch_generators
from leanstep.runtime.hooks import Hooks, Layer
from leanstep.strategies.base import Declined, Strategy, counted
from leanstep.strategies.recomputation.blocks import Recomputation, recomputed_modules
from leanstep.strategies.recomputation.kept_results import (
    ATTENTION,
    MODE_SLOWDOWN,
    KeptResults,
    keeps_attention,
)
from leanstep.strategies.recomputation.recorder import OperatorRecomputation
from leanstep.tracing.estimate import Estimate

_MOST_LEVELS = 96
_SEGMENT_RATIOS = (2, 3, 5, 8, 12, 20, 32)
_NESTED_RATIOS = (1, 2, 3, 5, 8)
_SAVES_OF_A_DEEP_CHAIN = 64
_SHARES = 16
_UNSEEN_CALLS = 16  # a loop is taken to hold no more than this many forward passes at once


@dataclass(frozen=True)
class ActivationCheckpointing(Strategy):
    """Gradient checkpointing (Chen et al., 2016). What is recomputed runs its forward pass twice.

    `torch.utils.checkpoint` is not used, since it would change buffers and attributes twice as well.
    """

    name = "activation_checkpointing"
    role = "graded"
    lowers = frozenset({"activations"})
    layer = Layer.RECOMPUTATION

    blocks: list[str] | None = None  # None: every block that is found
    keep_products: bool | None = None  # redo only the cheap operators
    segment_ratio: int | None = None  # recompute runs of operators, in place of blocks
    share: float | None = None  # of the forward pass, from its start, that is cut into such runs
    nested: bool | None = None  # the inputs of most runs are recomputed too
    keep_attention: bool | None = None  # redo all but attention, which in a long row costs the most

    def __post_init__(self) -> None:
        if self.segment_ratio is None:
            if self.share is not None or self.nested:
                raise ValueError("share and nested need segment_ratio")
        elif self.nested and self.share is not None:
            raise ValueError("nested takes the whole pass, and no share")
        elif self.blocks is not None or self.keep_products or self.keep_attention:
            raise ValueError("segment_ratio goes with none of blocks, keep_products and keep_attention")
        elif self.segment_ratio < 1 or not 0 < (1 if self.share is None else self.share) <= 1:
            raise ValueError("segment_ratio must be at least 1, and share above 0 and at most 1")

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        partitioner = analysis.partitioner
        order = partitioner.recomputation_order(
            analysis.blocks, whole=analysis.compiles
        )  # no hooks inside a graph
        if not order:
            if analysis.profile.has_own_checkpoints:
                raise Declined("The model already checkpoints its blocks.")
            if obstacle := partitioner.obstacle(partitioner.root):
                raise Declined(f"No block can safely run twice: {obstacle}.", "rejected")
            raise Declined("No block saves more for backward than its own inputs.")
        whole = partitioner.recomputation_order(analysis.blocks, whole=True)
        candidates = [[cls(_names(blocks)) for blocks in _thinned(order)]]
        if whole and whole != order:
            candidates.append([cls(_names(blocks)) for blocks in _thinned(whole)])
        if whole and analysis.hardware.is_cuda and not analysis.compiles:
            candidates.append([cls(_names(blocks), keep_products=True) for blocks in _thinned(whole)])
        if (
            whole
            and analysis.hardware.is_cuda
            and any(ATTENTION in name for name in analysis.profile.operators)
        ):
            candidates.append([cls(_names(blocks), keep_attention=True) for blocks in _thinned(whole)])
        return candidates

    @classmethod
    def fallbacks(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        if analysis.profile.has_own_checkpoints or not analysis.partitioner.total:
            return ()
        shares = [*(part / _SHARES for part in range(1, _SHARES)), None]
        return [[cls(segment_ratio=ratio, share=share) for share in shares] for ratio in _SEGMENT_RATIOS]

    @classmethod
    def last_resorts(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        if len(analysis.profile.saves) < _SAVES_OF_A_DEEP_CHAIN or not cls.fallbacks(analysis):
            return ()
        return [[cls(segment_ratio=ratio, nested=True)] for ratio in _NESTED_RATIOS]

    def _blocks(self, analysis: Analysis) -> list[Block]:
        return analysis.blocks if self.blocks is None else list(map(analysis.block, self.blocks))

    @property
    def _keeps(self) -> str:
        return "products" if self.keep_products else "attention" if self.keep_attention else ""

    def needs(self) -> Collection[Resource]:
        if self.keep_attention:  # tiles of it would not come in the same order twice
            return {Resource.OPERATOR_ORDER}
        # Runs of operators are replayed on the very tensors that the operators saw.
        return (
            ()
            if self.segment_ratio is None
            else {Resource.SAVED_TENSORS, Resource.WEIGHTS, Resource.OPERATORS, Resource.OPERATOR_ORDER}
        )

    def obstacle(self, analysis: Analysis) -> str:
        if self.segment_ratio is not None:
            return ""
        return next(filter(None, map(analysis.partitioner.obstacle, self._blocks(analysis))), "")

    @classmethod
    def precaution(cls, analysis: Analysis, room: int) -> Self | None:
        if analysis.profile.peak_bytes + _UNSEEN_CALLS * analysis.partitioner.total <= room:
            return None
        return cls.candidates(analysis)[0][-1]

    def apply(self, hooks: Hooks, analysis: Analysis) -> None:
        if self.segment_ratio is not None:
            saves = (self.share or (1 if self.nested else math.inf)) * max(len(analysis.profile.saves), 1)
            OperatorRecomputation(hooks, self.name, self.segment_ratio, saves, nested=bool(self.nested))
            return
        where, taken = hooks.backend.device, recomputed_modules(hooks)

        def memo() -> KeptResults:
            return KeptResults(torch_generators(where), products=bool(self.keep_products))

        keeps = self._keeps or keeps_attention(analysis.profile, hooks.claims)
        recomputation = Recomputation(hooks, self.name, memo if keeps else None)
        for block in self._blocks(analysis):
            if block.modules().isdisjoint(taken):
                recomputation.add(block, analysis.effects(block))

    def estimated_saving(self, analysis: Analysis) -> float:
        if self.segment_ratio is not None:
            return (self.share or 1) * analysis.partitioner.total
        return sum(map(analysis.partitioner.saving, self._blocks(analysis))) * (
            0.7 if self.keep_products else 1
        )

    def recorded_as(self, analysis: Analysis) -> Self | None:
        return None if self.share is None else replace(self, share=None)

    def estimate(self, estimate: Estimate, analysis: Analysis) -> None:
        if self.segment_ratio is not None and self.share is not None:
            _keep_the_rest(estimate, analysis, self.share)
            return
        modules = analysis.partitioner.modules
        taken = set().union(*map(modules, estimate.recomputed))
        keeps = self._keeps or "attention" * keeps_attention(analysis.profile, estimate.claims)
        slowdown = MODE_SLOWDOWN if keeps else 1.0
        for block in self._blocks(analysis):
            if modules(block).isdisjoint(taken):
                estimate.recompute(block, keeps=keeps, host_factor=slowdown)

    def is_estimated(self) -> bool:
        return self.segment_ratio is None or self.share is not None

    def describe(self, analysis: Analysis) -> str:
        if self.segment_ratio is not None:
            if self.nested:
                return "Recomputes the forward pass in runs of operators, and most of their inputs too."
            part = "the" if self.share is None else f"the first {self.share:.0%} of the"
            return f"Recomputes {part} forward pass in runs of operators."
        blocks, whole = self._blocks(analysis), set(analysis.blocks)
        inner = [block for block in blocks if block not in whole]
        parts = (
            [f"{len(blocks) - len(inner)} of {counted(len(whole), 'block')}"]
            if len(inner) < len(blocks)
            else []
        )
        if inner:
            parts.append(f"{counted(len(inner), 'cheap part')} such as {inner[0].name}")
        text = f"Recomputes {' and '.join(parts) or 'nothing'}"
        text += {
            "products": ", keeping matrix products and attention.",
            "attention": ", keeping attention.",
            "": ".",
        }[self._keeps]
        obstacle = analysis.partitioner.obstacle(analysis.partitioner.root)
        return f"{text} Left out: {obstacle}." if obstacle else text

    def suspects(self) -> list[str]:
        return self.blocks or []


def _keep_the_rest(estimate: Estimate, analysis: Analysis, share: float) -> None:
    """From a recording in which the whole pass is recomputed."""
    profile, recorded = analysis.profile, estimate.recorded
    rest = {storage for _, storage in profile.saves[int(share * len(profile.saves)) :]}
    sizes = [profile.sizes.get(storage, 0) for storage in rest]
    turn, start = recorded.backward, int(share * recorded.backward)
    inputs = recorded.per_row & (recorded.born > start) & (recorded.born < turn) & (recorded.freed > turn)
    gradients = 2 * max(sizes, default=0)  # of the first operators in backward
    estimate.hold(estimate.scale * (sum(sizes) + gradients) - estimate.sizes[inputs].sum(), turn, turn + 1)
    replayed = 1 - (1 - share) / 3  # a third of backward's time goes to replays
    estimate.stretch(turn, recorded.update, host=replayed, work=replayed)


def _names(blocks: list[Block]) -> list[str]:
    return [block.name for block in blocks]


def _thinned(order: list[list[Block]]) -> list[list[Block]]:
    stride = -(-len(order) // _MOST_LEVELS)
    return order[::-stride][::-1]
