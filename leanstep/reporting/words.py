"""The sentences and labels that the terminal and the HTML page share."""

from collections.abc import Mapping

from leanstep.core.figures import BenchRow, Footprint, StrategyRow, TensorInfo
from leanstep.reporting.report import Report
from leanstep.units import KIB, format_seconds, format_size

# From the most lasting to the most fleeting, which is also the order of stacking.
CATEGORIES = {
    "parameters": "parameters",
    "buffers": "buffers",
    "optimizer_state": "optimizer state",
    "workspaces": "workspaces",
    "inputs": "inputs",
    "gradients": "gradients",
    "autocast_copies": "autocast copies",
    "activations": "saved activations",
    "temporaries": "temporaries",
}
STATUSES = {
    "chosen": "chosen",
    "not_needed": "not needed",
    "rejected": "rejected",
    "unavailable": "unavailable",
}
NUMERICS = {
    "identical": "identical results",
    "reordered_sums": "sums in another order",
    "other_random_draws": "other random draws from the same distribution",
    "lower_precision": "lower precision",
    "inexact": "INEXACT, the gradients differ from the plain loop's",
}
_PHASES = {"optimizer": "update"}
_SHORT_PHASES = {"forward": "fwd", "backward": "bwd", "optimizer": "upd"}


def category_name(category: str) -> str:
    return CATEGORIES.get(category, category.replace("_", " "))


def phase_name(phase: str) -> str:
    return _PHASES.get(phase, phase)


def fitting_phase_name(phase: str, letters: int) -> str:
    names = (phase_name(phase), _SHORT_PHASES.get(phase, phase[:3]), phase_name(phase)[:1])
    return next((name for name in names if len(name) <= letters), "")


def categories_in(*tables: Mapping[str, int]) -> list[str]:
    """Those that hold anything, in stacking order."""
    held = dict.fromkeys(name for table in tables for name, size in table.items() if size)
    return [name for name in CATEGORIES if name in held] + [name for name in held if name not in CATEGORIES]


def size_or_dash(size: int | None) -> str:
    return "-" if size is None else format_size(size)


def seconds_or_dash(seconds: float | None) -> str:
    return "-" if seconds is None else format_seconds(seconds)


def share(part: float, whole: float) -> str:
    percent = 100 * part / whole if whole else 0
    return "<1%" if 0 < percent < 1 else f"{percent:.0f}%"


def shape_text(shape: list[int] | tuple[int, ...]) -> str:
    return " x ".join(map(str, shape)) or "scalar"


def tensor_text(tensor: TensorInfo) -> str:
    """Empty for a workspace, which is bare memory."""
    return tensor.dtype and f"{shape_text(tensor.shape)} {tensor.dtype.removeprefix('torch.')}"


def in_module(name: str) -> str:
    return name and (f"in module {name}" if name[0].isdigit() else f"in {name}")


def origin_text(tensor: TensorInfo) -> str:
    parts = (tensor.op, in_module(tensor.module), tensor.source and f"at {tensor.source}")
    return " ".join(part for part in parts if part)


def host_bytes(footprint: Footprint) -> int | None:
    """None for the few bytes of step counters that every CUDA loop keeps there."""
    return footprint.host_bytes if footprint.host_bytes >= 64 * KIB else None


def is_used(row: StrategyRow) -> bool:
    """Added by the plan. A row of reserved bytes is outside the total only because it frees no tensor."""
    return row.status == "chosen" and (row.in_total or row.counts_reserved)


def changes_something(report: Report) -> bool:
    return any(map(is_used, report.strategies)) or (
        report.chosen.peak_allocated_bytes != report.baseline.peak_allocated_bytes
    )


def footprints(report: Report) -> list[tuple[str, Footprint]]:
    """The columns to show: the plan's only if it differs from the plain loop."""
    columns = [("plain loop", report.baseline)]
    if changes_something(report):
        columns.append(("with the plan" if report.fits else "smallest plan", report.chosen))
    return columns


def verdict(report: Report) -> str:
    where = f" on {report.device}" if report.device else ""
    ranks = f" per rank, with {report.ranks} ranks" if report.ranks > 1 else ""
    start = "Fits" if report.fits else "Does not fit"
    return f"{start} in {format_size(report.budget_bytes)}{where}{ranks}"


def summary(report: Report) -> list[str]:
    """What follows the verdict, a sentence or two to a line."""
    lines = _fitting(report) if report.fits else _not_fitting(report)
    chosen, measured = report.chosen, report.measured
    if report.condition:
        lines.append(report.condition)
    if host_bytes(chosen):
        limit = report.host_limit_bytes
        allowed = "" if limit is None else f", of {format_size(limit)} available"
        lines.append(
            f"The plan needs {format_size(chosen.host_bytes)} of host memory{allowed} ({chosen.source})."
        )
    if measured is not None:
        time = "" if measured.step_seconds is None else f", {format_seconds(measured.step_seconds)} a step"
        error = prediction_error(chosen, measured)
        miss = f" (prediction {error})" if error and chosen.source == "predicted" else ""
        lines.append(f"Measured in training: peak {format_size(measured.peak_allocated_bytes)}{miss}{time}.")
    return lines


def _fitting(report: Report) -> list[str]:
    before, after = report.baseline, report.chosen
    peak = f"Peak {format_size(after.peak_allocated_bytes)}"
    changed = changes_something(report)
    if changed:
        lines = [f"{peak}, against {_plain_figure(format_size(before.peak_allocated_bytes), report)}."]
    else:
        lines = [f"{peak} ({after.source}). The loop fits as it is, so nothing is changed."]
    if after.step_seconds is not None:
        time = f"A step takes {format_seconds(after.step_seconds)}"
        if changed and before.step_seconds is not None:
            lines.append(f"{time}, against {_plain_figure(format_seconds(before.step_seconds), report)}.")
        else:
            lines.append(f"{time} ({after.source}).")
    return lines


def _plain_figure(figure: str, report: Report) -> str:
    before, after = report.baseline.source, report.chosen.source
    sources = after if before == after else f"{after} against {before}"
    return f"{figure} for the plain loop ({sources})"


def _not_fitting(report: Report) -> list[str]:
    smallest = report.chosen
    peak = smallest.peak_allocated_bytes
    line = f"The smallest reachable peak is {format_size(peak)} ({smallest.source})"
    if report.shortfall_bytes > 0:
        extras = "the allocator's overhead and the margin" if report.device_kind == "cuda" else "the margin"
        counted = f", counting {extras}" if report.shortfall_bytes > peak - report.budget_bytes else ""
        line += f": {format_size(report.shortfall_bytes)} short{counted}"
    held = sorted(smallest.by_category.items(), key=lambda item: -item[1])[:3]
    holders = [f"{category_name(name)} {format_size(size)}" for name, size in held if size > peak / 20]
    lines = [line + "."]
    if holders:
        lines.append(f"Held by: {', '.join(holders)}.")
    if tensor := next((tensor for tensor in report.chosen_largest_tensors if tensor.dtype), None):
        origin = origin_text(tensor)
        lines.append(
            f"The largest tensor there is {tensor_text(tensor)}, {format_size(tensor.bytes)}"
            + (f": {origin}." if origin else ".")
        )
    return lines


def prediction_error(predicted: Footprint | None, measured: Footprint | None) -> str:
    if predicted is None or measured is None or not measured.peak_allocated_bytes:
        return ""
    return f"{predicted.peak_allocated_bytes / measured.peak_allocated_bytes - 1:+.1%}"


def sources_of(rows: list[StrategyRow]) -> str:
    return " or ".join(sorted({row.source for row in rows if row.after_bytes is not None}, reverse=True))


def ordered_strategies(report: Report) -> list[StrategyRow]:
    """The chain of chosen rows first, then the rest by status."""
    order = list(STATUSES)
    return sorted(
        report.strategies, key=lambda row: (order.index(row.status), is_used(row), not row.in_total)
    )


def status_text(row: StrategyRow) -> str:
    return "already on" if row.status == "chosen" and not is_used(row) else STATUSES[row.status]


def numerics(report: Report) -> str:
    effects = [
        f"{text} ({', '.join(names)})"
        for kind, text in reversed(NUMERICS.items())
        if kind != "identical"
        and (names := [r.name for r in report.strategies if r.status == "chosen" and r.numerics == kind])
    ]
    return ("; ".join(effects) or "identical to the plain loop") + "."


def verification(report: Report) -> str:
    """What follows the word "verified" or "unverified"."""
    check = report.verification
    if check is None:
        return ""
    parts = [check.detail.rstrip(".")] if check.detail else []
    if check.difference is not None:
        parts.append(f"Measured gradient difference: {check.difference:.1e}")
    if check.precision_difference is not None:
        parts.append(f"Measured difference from lower precision: {check.precision_difference:.1e}")
    return ". ".join(parts) + "."


def batch_lines(report: Report) -> list[str]:
    scaling = report.batch
    if scaling is None:
        return []
    plain, lean = (
        "no limit found" if rows is None else str(rows) if rows else "none"
        for rows in (scaling.largest_plain, scaling.largest_with_strategies)
    )
    return [
        f"At batch size {scaling.batch_size}, the plain loop's peak is {format_size(scaling.fixed_bytes)} "
        f"plus {format_size(scaling.bytes_per_row)} a row.",
        f"Largest batch that fits: {plain} in the plain loop, {lean} with strategies.",
    ]


def bench_cells(row: BenchRow) -> list[str]:
    """Predicted peak, measured peak, error, predicted time, measured time."""
    predicted, measured = row.predicted, row.measured
    outcome = row.outcome.replace("_", " ")
    return [
        size_or_dash(predicted.peak_allocated_bytes if predicted else None),
        format_size(measured.peak_allocated_bytes) if measured and row.outcome == "ran" else outcome,
        prediction_error(predicted, measured) or "-",
        seconds_or_dash(predicted.step_seconds if predicted else None),
        seconds_or_dash(measured.step_seconds if measured else None),
    ]
