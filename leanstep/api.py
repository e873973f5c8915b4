"""Planning without training."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from leanstep.backends.select import backend_for, resolve_device, resolve_hardware
from leanstep.core.errors import UsageError
from leanstep.core.figures import BenchRow, Verification
from leanstep.core.hardware import Hardware
from leanstep.core.plans import Plan
from leanstep.core.trace import Trace
from leanstep.distributed.planner import SharedPlanner
from leanstep.planner.budget import resolve_limits
from leanstep.planner.planner import Decision, Options, Planner
from leanstep.reporting.batch_size import batch_scaling
from leanstep.reporting.explain import alone, explain, explain_loop, timed_footprint
from leanstep.reporting.findings import find
from leanstep.reporting.report import Report
from leanstep.runtime.workload import LossFn, SplitBatch, Workload, checked, default_loss
from leanstep.strategies.base import Declined


def plan(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loss_fn: LossFn | None = None,
    batch: Any = None,
    *,
    budget: int | str = "auto",
    mixed_precision: str = "auto",
    device: torch.device | str | None = None,
    gpu: str | None = None,
    gpus: int = 1,
    host_memory: int | str | None = None,
    max_grad_norm: float | None = None,
    split_batch: SplitBatch | None = None,
    allow_inexact_split: bool = False,
) -> Report:
    """What `LeanTrainer` would do with this batch. Nothing is trained, and nothing is changed.

    `gpu` names a card that need not be present.
    """
    if batch is None:
        raise UsageError("Planning needs one batch, to see its shapes. Pass batch=next(iter(loader)).")
    workload = checked(Workload(model, optimizer, loss_fn or default_loss, batch, max_grad_norm, split_batch))
    return plan_workload(
        workload,
        resolve_hardware(device, gpu),
        budget=budget,
        mixed_precision=mixed_precision,
        host_memory=host_memory,
        ranks=gpus,
        allow_inexact_split=allow_inexact_split,
        where=None if gpu else resolve_device(device),
    )


def plan_workload(
    workload: Workload,
    hardware: Hardware,
    *,
    budget: object = "auto",
    mixed_precision: str = "auto",
    host_memory: object = None,
    ranks: int = 1,
    baseline: Trace | None = None,
    own_micro_batch: int | None = None,
    allow_inexact_split: bool = False,
    where: torch.device | None = None,
) -> Report:
    """`baseline` is a script's own loop, which then stands in for the textbook one."""
    options = Options(
        mixed_precision, allow_inexact_split, ranks=ranks, explains=True, own_micro_batch=own_micro_batch
    )
    backend = backend_for(hardware, where)
    limits = resolve_limits(budget, host_memory, backend)
    planner = (SharedPlanner if ranks > 1 else Planner)(checked(workload), backend, options)
    report = full_report(planner, planner.decide(limits, {}), baseline)
    report.verification = Verification(
        "unverified", "Planning uses no data. The trainer verifies on its first batch."
    )
    return report


def full_report(planner: Planner, decision: Decision, own_loop: Trace | None = None) -> Report:
    report, baseline = explain(planner, decision, own_loop)
    report.batch = batch_scaling(planner, decision)
    report.findings = find(report, baseline, planner.predictor.workload)
    planner.annotate(report, decision)
    return report


def plan_baseline_only(
    trace: Trace,
    hardware: Hardware,
    *,
    budget: object = "auto",
    reason: str,
    where: torch.device | None = None,
) -> Report:
    return explain_loop(trace, hardware, resolve_limits(budget, None, backend_for(hardware, where)), reason)


def bench_plans(
    workload: Workload,
    hardware: Hardware,
    report: Report,
    mixed_precision: str,
    own_micro_batch: int | None = None,
) -> list[BenchRow]:
    """The baseline, each usable strategy alone, and the chosen plan, each with its prediction."""
    planner = Planner(
        workload, backend_for(hardware), Options(mixed_precision, own_micro_batch=own_micro_batch)
    )
    chosen = Plan.load(report.plan)
    base, source = planner.options.start, planner.predictor.context.source
    rows = [BenchRow("baseline", base.to_dict(), "failed", predicted=replace(report.baseline, timeline=[]))]
    for row in report.strategies:
        single = alone(planner, row.name, chosen) if row.after_bytes is not None else None
        if row.name == "set_to_none":
            single = base.using(row.name, {"enabled": False})
        if single is None or isinstance(single, Declined) or single == base:
            continue
        trace = planner.predictor.trace(single, textbook=True)
        expandable = "expandable_segments" in single
        predicted = timed_footprint(trace, hardware, source, report.budget_bytes, expandable=expandable)
        name = "zero-filled gradients" if row.name == "set_to_none" else row.name
        rows.append(BenchRow(name, single.to_dict(), "failed", predicted=replace(predicted, timeline=[])))
    return [
        *rows,
        BenchRow("chosen", chosen.to_dict(), "failed", predicted=replace(report.chosen, timeline=[])),
    ]
