"""Planning without training."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from leanstep.backends.select import backend_for, resolve_device, resolve_hardware
from leanstep.core import progress
from leanstep.core.errors import UsageError
from leanstep.core.figures import BenchRow, Verification
from leanstep.core.garbage import full_collections_deferred
from leanstep.core.hardware import Hardware
from leanstep.core.options import Options
from leanstep.core.plans import Plan
from leanstep.core.resources import Resource
from leanstep.core.trace import Trace
from leanstep.planner.budget import resolve_limits
from leanstep.planner.planner import Planner
from leanstep.reporting.explain import alone, explain_loop, timed_footprint
from leanstep.reporting.full import full_report
from leanstep.reporting.report import Report
from leanstep.runtime.optimizer_set import joined
from leanstep.runtime.splitting import Split
from leanstep.runtime.workload import LossFn, SplitBatch, Workload, checked, default_loss
from leanstep.strategies.base import Declined
from leanstep.strategies.registry import STRATEGIES, claims


def plan(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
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
    compile: bool = False,
    on_gradients: Callable[[Any], None] | None = None,
) -> Report:
    """Report what `LeanTrainer` would do with this batch. Nothing is trained, and nothing is changed.

    Args:
        model: The model, on any device.
        optimizer: An optimizer built on its parameters, or a list of them.
        loss_fn: Called as `loss_fn(model, batch)`. By default, `model(**batch).loss`.
        batch: One batch, of the largest size that training will see.
        budget: Bytes, a size such as "6GiB" or "50%", or "auto" for all that is free.
        mixed_precision: "auto", "no", "bf16" or "fp16".
        device: Where training would run. By default a GPU, if there is one.
        gpu: The name of a card to plan for, which need not be present.
        gpus: The number of ranks, each with a batch of this size.
        host_memory: The most that offloading may take of the host's memory.
        max_grad_norm: The norm that gradients would be clipped to.
        split_batch: Called as `split_batch(batch, pieces)`, for a batch that has no rows to split by.
        allow_inexact_split: Allow micro-batches even where they change the result.
        compile: Allow `torch.compile` on repeated blocks.
        on_gradients: The trainer's hook. It is not called here, but it rules out updates during backward.
    """
    if batch is None:
        raise UsageError("Planning needs one batch, to see its shapes. Pass batch=next(iter(loader)).")
    workload = checked(
        Workload(
            model, joined(optimizer), loss_fn or default_loss, batch, max_grad_norm, split_batch, on_gradients
        )
    )
    return plan_workload(
        workload,
        resolve_hardware(device, gpu, model),
        budget=budget,
        mixed_precision=mixed_precision,
        host_memory=host_memory,
        ranks=gpus,
        allow_inexact_split=allow_inexact_split,
        compile=compile,
        where=None if gpu else resolve_device(device, model),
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
    barred: Mapping[str, str] | None = None,
    allow_inexact_split: bool = False,
    where: torch.device | None = None,
    compile: bool = False,
) -> Report:
    """`baseline` is a script's own loop, which then stands in for the textbook one."""
    options = Options(
        mixed_precision,
        allow_inexact_split,
        verify=True,
        compile=compile,
        ranks=ranks,
        owns_loop=not barred,
        explains=True,
    )
    backend = backend_for(hardware, where)
    limits = resolve_limits(budget, host_memory, backend)
    with progress.shown(), full_collections_deferred():
        planner = Planner(checked(workload), backend, options)
        decision = planner.decide(limits, barred or {})
        report = full_report(planner, decision, baseline)
    report.verification = Verification(
        "unverified", "Planning uses no data. The trainer verifies on its first batch."
    )
    split = planner.predictor.analysis.split if claims(decision.plan, Resource.BATCH) else None
    if decision.fits and isinstance(split, Split) and split.doubt:
        report.condition = f"It fits if verification on real data confirms the split: {split.doubt}."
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
) -> list[BenchRow]:
    """The baseline, each usable strategy alone, and the chosen plan, each with its prediction."""
    planner = Planner(
        workload,
        backend_for(hardware),
        Options(mixed_precision, verify=True),
    )
    chosen = Plan.load(report.plan)
    base, source = planner.base, planner.predictor.context.source
    rows = [BenchRow("baseline", base.to_dict(), "failed", predicted=replace(report.baseline, timeline=[]))]
    for row in report.strategies:
        single = alone(planner, row.name, chosen) if row.after_bytes is not None else None
        if off := STRATEGIES[row.name].opposite():
            single = base.using(row.name, off.settings())
        if single is None or isinstance(single, Declined) or single == base:
            continue
        trace = planner.predictor.trace(single, textbook=True)
        expandable = claims(single, Resource.ALLOCATOR)
        predicted = timed_footprint(trace, hardware, source, report.budget_bytes, expandable=expandable)
        name = "zero-filled gradients" if off else row.name
        rows.append(BenchRow(name, single.to_dict(), "failed", predicted=replace(predicted, timeline=[])))
    return [
        *rows,
        BenchRow("chosen", chosen.to_dict(), "failed", predicted=replace(report.chosen, timeline=[])),
    ]
