"""What is kept of a decision, so that its report is made only if someone asks for it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

from leanstep import _torch
from leanstep.api import full_report
from leanstep.core.figures import Footprint, Verification
from leanstep.planner.measure import highest
from leanstep.planner.planner import Decision, Planner
from leanstep.reporting.explain import timed_footprint
from leanstep.reporting.report import Report
from leanstep.runtime.optimizer_state import members
from leanstep.tracing.context import outline
from leanstep.units import format_size

_AGREEMENT = 0.05


class Record:
    def __init__(self, planner: Planner, decision: Decision, verification: Verification, volume: int) -> None:
        self.decision, self.volume = decision, volume
        self.measured: list[Footprint] = []
        self._planner, self.verification = planner, verification
        self._report: Report | None = None
        analysis = planner.predictor.analysis
        if planner.predictor.context.source == "predicted":
            analysis.workload = replace(analysis.workload, batch=outline(analysis.workload.batch))
        self._had_hooks = _torch.has_step_hooks(analysis.workload.optimizer)
        self._modes = [(module, module.training) for module in analysis.workload.model.modules()]
        self._trainable = [(p, p.requires_grad) for p in analysis.workload.parameters()]

    def prediction(self) -> Footprint:
        """The chosen plan's footprint, without the cost of a whole report."""
        decision, context = self.decision, self._planner.predictor.context
        expandable = "expandable_segments" in decision.plan
        return timed_footprint(
            decision.trace, context.hardware, context.source, decision.limits.room, expandable=expandable
        )

    def report(self) -> Report:
        if self._report is None:
            with self._as_planned(), self._without_later_hooks():
                self._report = full_report(self._planner, self.decision)
        report = replace(self._report, verification=self.verification if self.decision.fits else None)
        if self.measured:
            report.measured = highest(self.measured)
            gap = report.measured.peak_allocated_bytes - report.chosen.peak_allocated_bytes
            if gap > _AGREEMENT * report.chosen.peak_allocated_bytes:
                note = f"The real steps held {format_size(gap)} more: other tensors, or kernels' scratch."
                report.assumptions = [*report.assumptions, note]
        return report

    def _without_later_hooks(self) -> AbstractContextManager[None]:
        optimizer = self._planner.predictor.workload.optimizer
        return nullcontext() if self._had_hooks else _torch.step_hooks_suspended(members(optimizer))

    @contextmanager
    def _as_planned(self) -> Iterator[None]:
        """The user may have called eval() or frozen layers since."""

        def apply(modes: list, trainable: list) -> None:  # type: ignore[type-arg]
            for module, training in modes:
                module.training = training
            for parameter, flag in trainable:
                parameter.requires_grad_(flag)

        now = [(m, m.training) for m, _ in self._modes], [(p, p.requires_grad) for p, _ in self._trainable]
        apply(self._modes, self._trainable)
        try:
            yield
        finally:
            apply(*now)
