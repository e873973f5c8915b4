"""Cut the batch into micro-batches, and make one update from all of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from leanstep.engine import internals
from leanstep.engine.cutting import Cut
from leanstep.engine.denominators import Count, unwatched
from leanstep.engine.step import Step
from leanstep.report import Numerics
from leanstep.strategies.base import Declined, Strategy
from leanstep.survey.cuts import Uncut
from leanstep.survey.survey import Survey

_MOST_PIECES = 4096  # joining their results takes operators for each, which a trace must hold
_MOST_MEASURED_PIECES = 64  # where the step needs data, planning really runs every piece
_MOST_CUSTOM_PIECES = 1024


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
    def ladders(cls, survey: Survey) -> Sequence[Sequence[Self]]:
        cut, batch = usable_cut(survey), survey.workload.batch
        if cut.splitter is not None:
            counts = [2]
            while counts[-1] < _MOST_CUSTOM_PIECES and len(cut.split(batch, 2 * counts[-1])) > counts[-1]:
                counts.append(2 * counts[-1])
            return [[cls(pieces=count) for count in counts]]
        rows, counts = cut.rows(batch), [2]
        most = min(rows, _MOST_PIECES if survey.seen.simulated else _MOST_MEASURED_PIECES)
        while counts[-1] < most:
            counts.append(min(most, max(counts[-1] + 1, int(counts[-1] * 1.2))))
        sizes = dict.fromkeys(math.ceil(rows / count) for count in counts)
        return [[cls(micro_batch_size=size) for size in sizes]]

    def apply(self, step: Step, survey: Survey) -> None:
        step.cut = cut = usable_cut(survey)
        step.piece_count = lambda batch: self._count(cut, batch)
        step.assume(
            self.name, "the gradient hooks", lambda: any(map(internals.has_gradient_hooks, step.parameters))
        )
        step.checks_path = not (cut.inexact or survey.compiles)
        for block in survey.blocks if cut.needs_watching else ():
            if block.span is None and not survey.reduces_to_scalar(block):
                step.wrap(block, unwatched)

    def _count(self, cut: Cut, batch: Any) -> int:
        if self.pieces is not None or self.micro_batch_size is None:
            return self.pieces or 1
        return math.ceil(cut.rows(batch) / self.micro_batch_size)

    def reach(self, survey: Survey) -> float:
        rows = usable_cut(survey).rows(survey.workload.batch)
        return 1 - (1 / self.pieces if self.pieces else (self.micro_batch_size or 0) / rows)

    def describe(self, survey: Survey) -> str:
        cut, batch = usable_cut(survey), survey.workload.batch
        count = len(cut.split(batch, self._count(cut, batch)))
        size = "" if cut.splitter else f" of {math.ceil(cut.rows(batch) / count)}"
        by_count = any(isinstance(divisor, Count) for divisor in cut.divisors)
        weights = "weighted by what the loss counts" if by_count else "weighted by rows"
        text = f"{count} micro-batches{size}, {'summed' if 'nothing' in cut.divisors else weights}."
        return f"{text} Inexact, as you allowed: {cut.inexact}." if cut.inexact else text

    def numerics(self, survey: Survey) -> Numerics:
        cut = usable_cut(survey)
        return "inexact" if cut.inexact else "other_random_draws" if cut.draws_random else "reordered_sums"


def usable_cut(survey: Survey) -> Cut:
    found = survey.cut
    if isinstance(found, Cut) and found.doubt and not survey.can_probe and found.splitter is None:
        found = Uncut(f"{found.doubt}, and only real data could show that this is harmless", found)
    if isinstance(found, Cut):
        return found
    if found.guess is None:
        raise Declined(f"{found.reason[0].upper()}{found.reason[1:]}.")
    if not survey.allow_inexact_split:
        raise Declined(f"Cutting the batch would change the result: {found.reason}.", "rejected")
    return replace(found.guess, inexact=found.reason)
