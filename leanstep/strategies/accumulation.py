"""Split the batch into micro-batches, and make one update from all of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from leanstep import _torch
from leanstep.analysis.analysis import Analysis
from leanstep.analysis.splits import Unsplittable
from leanstep.core.figures import Numerics
from leanstep.runtime.normalisers import Count, unwatched
from leanstep.runtime.splitting import Split
from leanstep.runtime.step import Step
from leanstep.strategies.base import Declined, Strategy

_MOST_MICRO_BATCHES = 4096  # joining their results takes operators for each, which a trace must hold
_MOST_MEASURED_MICRO_BATCHES = 64  # where the step needs data, planning really runs every micro-batch
_MOST_CUSTOM_MICRO_BATCHES = 1024


@dataclass(frozen=True)
class GradientAccumulation(Strategy):
    name = "gradient_accumulation"
    role = "pivot"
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
        if split.splitter is not None:
            counts = [2]
            while (
                counts[-1] < _MOST_CUSTOM_MICRO_BATCHES
                and len(split.parts(batch, 2 * counts[-1])) > counts[-1]
            ):
                counts.append(2 * counts[-1])
            return [[cls(pieces=count) for count in counts]]
        rows, counts = split.rows(batch), [2]
        most = min(rows, _MOST_MICRO_BATCHES if analysis.profile.simulated else _MOST_MEASURED_MICRO_BATCHES)
        while counts[-1] < most:
            counts.append(min(most, max(counts[-1] + 1, int(counts[-1] * 1.2))))
        sizes = dict.fromkeys(math.ceil(rows / count) for count in counts)
        return [[cls(micro_batch_size=size) for size in sizes]]

    def apply(self, step: Step, analysis: Analysis) -> None:
        step.split = split = usable_split(analysis)
        step.micro_batch_count = lambda batch: self._count(split, batch)
        step.assume(
            self.name, "the gradient hooks", lambda: any(map(_torch.has_gradient_hooks, step.parameters))
        )
        step.checks_path = not (split.inexact or analysis.compiles)
        for block in analysis.blocks if split.needs_watching else ():
            if block.span is None and not analysis.reduces_to_scalar(block):
                step.wrap(block, unwatched)

    def _count(self, split: Split, batch: Any) -> int:
        if self.pieces is not None or self.micro_batch_size is None:
            return self.pieces or 1
        return math.ceil(split.rows(batch) / self.micro_batch_size)

    def estimated_saving(self, analysis: Analysis) -> float:
        rows = usable_split(analysis).rows(analysis.workload.batch)
        return 1 - (1 / self.pieces if self.pieces else (self.micro_batch_size or 0) / rows)

    def describe(self, analysis: Analysis) -> str:
        split, batch = usable_split(analysis), analysis.workload.batch
        count = len(split.parts(batch, self._count(split, batch)))
        size = "" if split.splitter else f" of {math.ceil(split.rows(batch) / count)}"
        by_count = any(isinstance(divisor, Count) for divisor in split.divisors)
        weights = "weighted by what the loss counts" if by_count else "weighted by rows"
        text = f"{count} micro-batches{size}, {'summed' if 'nothing' in split.divisors else weights}."
        return f"{text} Inexact, as you allowed: {split.inexact}." if split.inexact else text

    def numerics(self, analysis: Analysis) -> Numerics:
        split = usable_split(analysis)
        return (
            "inexact" if split.inexact else "other_random_draws" if split.draws_random else "reordered_sums"
        )


def usable_split(analysis: Analysis) -> Split:
    found = analysis.split
    if isinstance(found, Split) and found.doubt and not analysis.can_probe and found.splitter is None:
        found = Unsplittable(f"{found.doubt}, and only real data could show that this is harmless", found)
    if isinstance(found, Split):
        return found
    if found.guess is None:
        raise Declined(f"{found.reason[0].upper()}{found.reason[1:]}.")
    if not analysis.allow_inexact_split:
        raise Declined(f"Splitting the batch would change the result: {found.reason}.", "rejected")
    return replace(found.guess, inexact=found.reason)
