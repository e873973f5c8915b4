"""A whole report: the accounting, each strategy's row, batch sizes and findings."""

from leanstep.core import progress
from leanstep.core.trace import Trace
from leanstep.planner.decision import Decision
from leanstep.planner.planner import Planner
from leanstep.reporting.batch_size import batch_scaling
from leanstep.reporting.explain import explain
from leanstep.reporting.findings import find
from leanstep.reporting.platform import weight_findings
from leanstep.reporting.ranks import add_ranks
from leanstep.reporting.report import Report


def full_report(planner: Planner, decision: Decision, own_loop: Trace | None = None) -> Report:
    progress.say("writing the report")
    report, baseline = explain(planner, decision, own_loop)
    report.batch = batch_scaling(planner, decision)
    workload, hardware = planner.predictor.workload, planner.hardware
    report.findings = [*weight_findings(hardware, workload), *find(report, baseline, workload, hardware)]
    if planner.options.ranks > 1:
        add_ranks(report, planner, decision)
    return report
