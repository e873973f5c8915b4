"""What the child processes do: load the target, then plan it or measure one row."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

from leanstep.api import bench_plans, plan_baseline_only, plan_workload
from leanstep.backends.backend import why_measured
from leanstep.backends.select import resolve_device, resolve_hardware
from leanstep.cli.isolation import expect_progress
from leanstep.cli.log import logger
from leanstep.cli.outcome import Planned
from leanstep.core.errors import LeanstepError, TraceError, UsageError
from leanstep.core.figures import BenchRow, Finding
from leanstep.core.garbage import full_collections_deferred
from leanstep.core.hardware import Hardware
from leanstep.core.plans import Plan
from leanstep.planner.bench import measure_row, run_row
from leanstep.reporting.report import Report
from leanstep.strategies.registry import precision_of
from leanstep.targets.bare import load_bare_model
from leanstep.targets.hub import load_hub_model
from leanstep.targets.loaded import Loaded
from leanstep.targets.request import Request
from leanstep.targets.script.load import load_script, measure_script
from leanstep.targets.user_code import cause_of
from leanstep.targets.workload_file import load_workload_file
from leanstep.tracing.simulation import without_data
from leanstep.units import format_size

_LOADERS = {"workload": load_workload_file, "model": load_bare_model, "hub": load_hub_model}
_SHARED_LIBRARIES = ("transformers", "peft", "torchvision", "timm")


def plan_target(request: Request, for_bench: bool, needs_data: str | None) -> Planned | str:
    """Load and plan the target. Returns the cause instead, if it must be loaded again with real data."""
    hardware = resolve_hardware(request.device, request.gpu)
    if for_bench and not hardware.present:
        raise UsageError(
            f"bench trains for real, and --gpu {request.gpu} names a card to predict for. "
            "Leave it out to measure this machine, or use `leanstep plan`."
        )
    if needs_data is None and (why := why_measured(hardware)):
        return f"{why}."
    loaded = None
    try:
        loaded = _load(request, hardware, real=needs_data is not None)
        logger.debug("Loaded %s; planning for %s", request.target.name, hardware)
        precision = _precision(request, loaded)
        report = _report(request, loaded, hardware, precision)
        if not report.fits and loaded.own_checkpoints:
            for module, flag in loaded.own_checkpoints:
                setattr(module, flag, True)
            report = _report(request, loaded, hardware, precision)
        if not report.fits and loaded.may_lower and request.mixed_precision == "auto":
            report = _report(request, loaded, hardware, precision := "auto")
    except Exception as error:
        if needs_data is None and _data_may_help(error, request, hardware, loading=loaded is None):
            logger.debug("The target does not run without data", exc_info=True)
            return cause_of(error).splitlines()[0]
        raise
    if needs_data is not None:
        loaded.assumptions.append(f"It was loaded with real data, because without: {needs_data}")
    report.assumptions[:0] = loaded.assumptions
    if request.target.kind == "script":
        report.findings[:0] = _about_the_script(report, loaded)
    if report.fits and loaded.workload is not None:
        report.snippet = loaded.advise(_options(request, report))
        if request.gpus > 1:
            report.snippet = (
                f"# Launch with: torchrun --nproc-per-node {request.gpus} train.py\n{report.snippet}"
            )
    if for_bench:
        report.bench = _bench_rows(loaded, hardware, report, precision)
    libraries = [name for name in sys.modules if name.partition(".")[0] in _SHARED_LIBRARIES]
    return Planned(report, hardware, libraries, needs_data is not None)


def bench_row(request: Request, planned: Planned, row: BenchRow) -> BenchRow:
    hardware = planned.hardware
    device = resolve_device(request.device)
    cap = planned.report.budget_bytes if hardware.is_gpu else None
    if request.target.kind == "script" and row.name == "baseline":
        return run_row(row, hardware, lambda: measure_script(request, hardware, device, cap, expect_progress))

    def load() -> Loaded:
        if request.target.kind != "script" or planned.needs_data:
            return _load(request, hardware, real=True)
        # For real, the script itself might run out of memory before there is a step to measure.
        return load_script(request, hardware, expect_progress, real=False, fill=True)

    return measure_row(row, lambda: load().workload, hardware, device, cap)


def _load(request: Request, hardware: Hardware, *, real: bool) -> Loaded:
    if request.target.kind == "script":
        return load_script(request, hardware, expect_progress, real=real)
    with contextlib.nullcontext() if real else without_data(hardware), full_collections_deferred():
        loaded = _LOADERS[request.target.kind](request)
    assert loaded.workload is not None
    loaded.workload = dataclasses.replace(loaded.workload, max_grad_norm=request.max_grad_norm)
    return loaded


def _data_may_help(error: Exception, request: Request, hardware: Hardware, *, loading: bool) -> bool:
    if request.target.kind == "script":  # it would run again, with its side effects
        return isinstance(error, TraceError) and hardware.present
    if isinstance(error, TraceError):
        return True
    # Set-up that checks its own numbers fails in these ways on tensors that hold none.
    is_about_values = isinstance(error, RuntimeError | ValueError | AssertionError | ArithmeticError)
    return loading and is_about_values and not isinstance(error, LeanstepError)


def _precision(request: Request, loaded: Loaded) -> str:
    asked = request.mixed_precision
    return loaded.mixed_precision or asked if asked == "auto" else asked


def _report(request: Request, loaded: Loaded, hardware: Hardware, precision: str) -> Report:
    where = resolve_device(request.device) if hardware.present else None
    if loaded.workload is None:
        assert loaded.baseline is not None
        budget, reason = request.budget, loaded.reason
        return plan_baseline_only(loaded.baseline, hardware, budget=budget, reason=reason, where=where)
    return plan_workload(
        loaded.workload,
        hardware,
        budget=request.budget,
        mixed_precision=precision,
        host_memory=request.host_memory,
        ranks=request.gpus,
        baseline=loaded.baseline,
        barred=loaded.barred,
        where=where,
    )


def _about_the_script(report: Report, loaded: Loaded) -> Iterator[Finding]:
    """What the plan alone does not tell of a script."""
    own = report.baseline.peak_reserved_bytes
    need = loaded.evaluation_bytes + max(report.chosen.at_rest_bytes, default=0)
    if report.fits and loaded.evaluation_bytes and need > report.budget_bytes:
        yield Finding(
            "evaluation",
            "The script's own evaluation does not fit the budget",
            f"It takes about {format_size(need)}, and this plan covers only training.",
            "It gets a plan of its own when it runs. If none fits, evaluate on smaller batches.",
        )
    elif loaded.workload is not None and own + report.margin_bytes <= report.budget_bytes:
        yield Finding(
            "fits_already",
            "The script fits as it is",
            f"Its own loop needs {format_size(own)} of {format_size(report.budget_bytes)}.",
            "Nothing has to change. Pass a smaller --budget to see what can be saved.",
        )


def _bench_rows(loaded: Loaded, hardware: Hardware, report: Report, precision: str) -> list[BenchRow]:
    own_loop = BenchRow("baseline", {}, "ran", "the script's own loop", predicted=report.baseline)
    if loaded.workload is None:
        return [own_loop]
    rows = bench_plans(loaded.workload, hardware, report, precision)
    return [own_loop if loaded.baseline and row.name == "baseline" else row for row in rows]


def _options(request: Request, report: Report) -> dict[str, Any]:
    """What makes the training choose as the planner did here."""
    chosen, asked = precision_of(Plan.load(report.plan)), request.mixed_precision
    is_implied = chosen == "no" and request.target.kind == "script"  # whose own autocast stays
    options = dataclasses.asdict(request) | {
        "mixed_precision": asked if asked != "auto" or is_implied else chosen
    }
    names = ("budget", "mixed_precision", "device", "host_memory", "max_grad_norm")
    return {name: options[name] for name in names if options[name] not in (None, "auto")}
