"""Split the batch into micro-batches, and make one update from all of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from leanstep.analysis.analysis import Analysis
from leanstep.analysis.splits import Unsplittable
from leanstep.core.figures import Numerics
from leanstep.core.frames import where
from leanstep.core.reasons import Code
from leanstep.core.resources import Resource
from leanstep.runtime.blocks import Block
from leanstep.runtime.hooks import Hooks
from leanstep.runtime.normalisers import Count, unwatched
from leanstep.runtime.reach import Reach
from leanstep.runtime.schedule import MicroBatches, Schedule
from leanstep.runtime.split_guard import SplitGuard, as_one_call
from leanstep.runtime.splitting import Split
from leanstep.strategies.base import Declined, Strategy, rejected, sentence
from leanstep.tracing.estimate import Estimate

_MOST_MICRO_BATCHES = 4096  # joining their results takes operators for each, which a trace must hold
_MOST_MEASURED_MICRO_BATCHES = 64  # where the step needs data, planning really runs every micro-batch
_MOST_CUSTOM_MICRO_BATCHES = 1024


@dataclass(frozen=True)
class GradientAccumulation(Strategy):
    """Gradient accumulation, with exact loss weights. Each micro-batch costs the host a pass of Python."""

    name = "gradient_accumulation"
    role = "outer"
    claims = frozenset({Resource.BATCH})
    lowers = frozenset({"activations", "logits", "pairs"})
    helps_evaluation = True

    micro_batch_size: int | None = None
    pieces: int | None = None

    def __post_init__(self) -> None:
        given = [value for value in (self.micro_batch_size, self.pieces) if value is not None]
        if len(given) != 1 or given[0] < 1:
            raise ValueError("give one positive number, micro_batch_size or pieces")

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        split, batch = usable_split(analysis), analysis.workload.batch
        if split.logs and not analysis.options.allow_inexact_split:  # a plan that asks for it gets it
            raise rejected(
                f"{split.logs} would be set for each micro-batch. Return it in the outputs instead"
            )
        if split.splitter is not None:
            counts = [2]
            while (
                counts[-1] < _MOST_CUSTOM_MICRO_BATCHES
                and len(split.parts(batch, 2 * counts[-1])) > counts[-1]
            ):
                counts.append(2 * counts[-1])
            return [[cls(pieces=count) for count in counts]]
        rows, counts = split.rows(batch), [2]
        most = min(
            rows // split.fewest_rows or 1,
            _MOST_MICRO_BATCHES if analysis.profile.simulated else _MOST_MEASURED_MICRO_BATCHES,
        )
        while counts[-1] < most:
            counts.append(min(most, max(counts[-1] + 1, int(counts[-1] * 1.2))))
        sizes = dict.fromkeys(math.ceil(rows / count) for count in counts)
        even = [size for size in sizes if not rows % size]  # a second size would be compiled too
        return [
            [cls(micro_batch_size=size) for size in (even if analysis.compiles and len(even) > 2 else sizes)]
        ]

    def apply(self, hooks: Hooks, analysis: Analysis) -> None:
        split = usable_split(analysis)
        hooks.has_modes |= split.needs_watching or not split.inexact
        if split.statistics:  # any block may take one
            return
        fixed = [] if split.inexact or analysis.compiles else analysis.fact(_blocks_of_libraries)
        for block in analysis.blocks if split.needs_watching else fixed:
            if block.span is None and not analysis.reduces_to_scalar(block):
                hooks.wrap(block, unwatched)
        for block in fixed:
            hooks.wrap(block, as_one_call)

    def schedule(self, inner: Schedule, analysis: Analysis) -> MicroBatches:
        split = usable_split(analysis)
        guard = None if split.inexact else SplitGuard(split, compiles=analysis.compiles)
        return MicroBatches(split, partial(self._count, split), guard)

    def for_sample(self, sample: Any, analysis: Analysis) -> Self:
        """Unequal micro-batches, no larger than the plan's."""
        split = usable_split(analysis)
        if split.splitter is not None or self.micro_batch_size is None:
            return type(self)(pieces=min(self.pieces or 2, 3))
        return type(self)(min(self.micro_batch_size, (split.rows(sample) + 1) // 2))

    def _count(self, split: Split, batch: Any) -> int:
        if self.pieces is not None or self.micro_batch_size is None:
            return self.pieces or 1
        return math.ceil(split.rows(batch) / self.micro_batch_size)

    def estimated_saving(self, analysis: Analysis) -> float:
        rows = usable_split(analysis).rows(analysis.workload.batch)
        return 1 - (1 / self.pieces if self.pieces else (self.micro_batch_size or 0) / rows)

    def estimate(self, estimate: Estimate, analysis: Analysis) -> None:
        split, batch = usable_split(analysis), analysis.workload.batch
        estimate.passes = min(self._count(split, batch), split.rows(batch))
        if split.needs_watching:
            estimate.sync(estimate.recorded.backward)

    def is_estimated(self) -> bool:
        return self.micro_batch_size is not None  # only the user's function knows what its parts are like

    def share_of_batch(self, analysis: Analysis) -> float:
        split, batch = usable_split(analysis), analysis.workload.batch
        return math.ceil(split.rows(batch) / self._count(split, batch)) / split.rows(batch)

    def describe(self, analysis: Analysis) -> str:
        split, batch = usable_split(analysis), analysis.workload.batch
        count = len(split.parts(batch, self._count(split, batch)))
        size = "" if split.splitter else f" of {math.ceil(split.rows(batch) / count)}"
        by_count = any(isinstance(divisor, Count) for divisor in split.divisors)
        weights = "weighted by what the loss counts" if by_count else "weighted by rows"
        text = f"{count} micro-batches{size}, {'summed' if 'nothing' in split.divisors else weights}."
        if split.statistics:
            text += f" The statistics {where(split.statistics.lines()[0])} are the whole batch's."
        text += f" {split.logs} is set for each micro-batch." if split.logs else ""
        return f"{text} Inexact, as you allowed: {split.inexact}." if split.inexact else text

    def numerics(self, analysis: Analysis) -> Numerics:
        split = usable_split(analysis)
        return (
            "inexact" if split.inexact else "other_random_draws" if split.draws_random else "reordered_sums"
        )


def _blocks_of_libraries(analysis: Analysis) -> list[Block]:
    return [b for b in analysis.blocks if b.span is None and not Reach(b.named_modules()).has_users_code]


def usable_split(analysis: Analysis) -> Split:
    found = analysis.split
    if isinstance(found, Split) and found.doubt and not analysis.options.verify and found.splitter is None:
        found = Unsplittable(f"{found.doubt}, and only real data could show that this is harmless", found)
    if isinstance(found, Split):
        return found
    if found.guess is None:
        raise Declined(sentence(found.reason))
    if not analysis.options.allow_inexact_split:
        # Rows that meet may yet cancel out, and a changed attribute may never be read.
        is_shown = found.code in (Code.BATCH_NORM, Code.SPLIT_DIFFERS)
        verdict = "would change the result" if is_shown else "is not shown to be exact"
        raise Declined(f"Splitting the batch {verdict}: {found.reason}.", "rejected")
    return replace(found.guess, inexact=found.reason)
