"""A whole report: the accounting, each strategy's row, batch sizes and findings."""

from leanstep.core import progress
from leanstep.core.trace import Trace
from leanstep.planner.decision import Decision
from leanstep.planner.planner import Planner
from leanstep.reporting.alternatives import alternatives
from leanstep.reporting.batch_size import batch_scaling
from leanstep.reporting.context_length import longest_context
from leanstep.reporting.explain import explain
from leanstep.reporting.findings import find
from leanstep.reporting.platform import weight_findings
from leanstep.reporting.ranks import add_ranks
from leanstep.reporting.report import Report

_SLOW = 1.4  # times the plain loop


def full_report(planner: Planner, decision: Decision, own_loop: Trace | None = None) -> Report:
    progress.say("writing the report")
    report, baseline = explain(planner, decision, own_loop)
    report.batch = batch_scaling(planner, decision)
    workload, hardware = planner.predictor.workload, planner.hardware
    report.findings = [*weight_findings(hardware, workload), *find(report, baseline, workload, hardware)]
    if planner.options.ranks > 1:
        add_ranks(report, planner, decision)
    elif planner.options.train and (not report.fits or _is_slow(report)):
        progress.say("looking for other ways to fit")
        report.findings += filter(
            None, [*alternatives(planner, decision), longest_context(planner, decision)]
        )
    return report


def _is_slow(report: Report) -> bool:
    plain, chosen = report.baseline.step_seconds, report.chosen.step_seconds
    return bool(plain and chosen and chosen > _SLOW * plain)
