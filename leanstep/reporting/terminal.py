"""A report as terminal text."""

import itertools

from leanstep.core.figures import Finding, Footprint, StrategyRow, TensorInfo
from leanstep.reporting import words
from leanstep.reporting.page import Cell, Drawing, Page
from leanstep.reporting.report import Report
from leanstep.reporting.timeline import draw_timelines
from leanstep.units import format_size

TENSORS_SHOWN = 5
_STATUS_STYLES = {"chosen": "green", "rejected": "yellow"}


def renderable(report: Report) -> Drawing:
    """For `rich.console.Console.print`."""
    return Drawing(lambda page: _draw_report(page, report))


def render_text(report: Report, *, width: int | None = None, encoding: str | None = None) -> str:
    return renderable(report).text(width, encoding)


def _draw_report(page: Page, report: Report) -> None:
    page.paragraph((words.verdict(report), "bold green" if report.fits else "bold red"), indent=0)
    for line in words.summary(report):
        page.paragraph(line)
    columns = words.footprints(report)
    is_cuda = report.device_kind == "cuda"
    draw_categories(page, columns, reserved=is_cuda)
    draw_timelines(page, columns, report.budget_bytes)
    _draw_strategies(page, report)
    _draw_result(page, report)
    draw_tensors(
        page, "Largest tensors at the plain loop's peak", report.baseline.source, report.largest_tensors
    )
    draw_findings(page, report.findings, report.baseline.source)
    if report.batch is not None:
        page.heading("Batch size", "predicted")
        for line in words.batch_lines(report):
            page.paragraph(line)
    _draw_bench(page, report)
    draw_list(page, "Assumptions", report.assumptions)
    if report.snippet:
        page.heading("To train with this plan")
        page.line()
        for line in report.snippet.strip("\n").expandtabs(4).splitlines():
            page.line(line)


def draw_categories(page: Page, columns: list[tuple[str, Footprint]], *, reserved: bool) -> None:
    footprints = [footprint for _, footprint in columns]
    sources = list(dict.fromkeys(footprint.source for footprint in footprints))
    page.heading("Memory at the peak", " and ".join(sources))
    largest = max((size for f in footprints for size in f.by_category.values()), default=0)
    bar_width = max(0, min(30, (page.width - 22) // len(columns) - 17))

    def row(title: str, cells: list[str], style: str = "") -> list[Cell]:
        return [(title, style), *(part for cell in cells for part in ((cell, style), ""))]

    rows = [row("", [title for title, _ in columns], "dim")] if len(columns) > 1 else []
    if len(sources) > 1:
        rows.append(row("", [footprint.source for footprint in footprints], "dim"))
    for category in words.categories_in(*(footprint.by_category for footprint in footprints)):
        cells: list[Cell] = [words.category_name(category)]
        for footprint in footprints:
            size = footprint.by_category.get(category, 0)
            cells += [words.size_or_dash(size or None), (page.bar(size, largest, bar_width), "cyan")]
        rows.append(cells)
    rows.append(row("total", [format_size(f.peak_allocated_bytes) for f in footprints], "bold"))
    if reserved:
        rows.append(row("reserved by torch", [format_size(f.peak_reserved_bytes) for f in footprints]))
    if any(map(words.host_bytes, footprints)):
        rows.append(row("on the host", [words.size_or_dash(words.host_bytes(f)) for f in footprints]))
    if any(f.peak_phase for f in footprints):
        rows.append(row("reached in", [words.phase_name(f.peak_phase) or "-" for f in footprints], "dim"))
    page.table(rows, "<" + "><" * len(columns))


def _draw_strategies(page: Page, report: Report) -> None:
    rows = words.ordered_strategies(report)
    if not rows:
        return
    sources = words.sources_of(rows)
    page.heading("Strategies", sources and f"{sources} peak and step time, before and after")
    name_width = max(len(row.name) for row in rows) + 2
    for status, run in itertools.groupby(rows, words.status_text):
        group = list(run)
        title, by_reason = status.capitalize(), dict[str, list[StrategyRow]]()
        if group[0].status == "chosen":
            title += ", each on top of the last" * (status == "chosen" and len(group) > 1)
            alike = [[row] for row in group]
        else:
            title += ", each shown alone" * any(row.after_bytes is not None for row in group)
            for row in group:
                by_reason.setdefault(row.reason, []).append(row)
            alike = list(by_reason.values())
        page.paragraph((title, _STATUS_STYLES.get(status, "")))
        for same_reason in alike:
            _draw_alike(page, same_reason, name_width, sources)


def _draw_alike(page: Page, rows: list[StrategyRow], name_width: int, sources: str) -> None:
    """Rows that share a reason, which is given once."""
    reason, figures = rows[0].reason, [_figures(page, row, sources) for row in rows]
    for index, row in enumerate(rows):
        name: Cell = (row.name.ljust(name_width), "bold" if words.is_used(row) else "")
        beside = "" if any(figures) else "Likewise." if index else reason
        page.paragraph(figures[index] or (beside, "dim"), indent=4, lead=[name])
    if any(figures) and reason:
        page.paragraph((f"These {len(rows)}: {reason}" if len(rows) > 1 else reason, "dim"), indent=6)


def _figures(page: Page, row: StrategyRow, usual_source: str) -> str:
    if row.before_bytes is None or row.after_bytes is None:
        return ""
    arrow = "→" if page.unicode else "->"
    figures = f"{format_size(row.before_bytes):>8} {arrow} {format_size(row.after_bytes):<8}"
    if row.before_seconds is not None and row.after_seconds is not None:
        before, after = (words.seconds_or_dash(s) for s in (row.before_seconds, row.after_seconds))
        figures += f"  {before:>7} {arrow} {after}"
    return figures + (f" ({row.source})" if row.source != usual_source else "")


def _draw_result(page: Page, report: Report) -> None:
    if not words.changes_something(report) and report.verification is None:
        return
    page.heading("Effect on training")
    inexact = any(row.status == "chosen" and row.numerics == "inexact" for row in report.strategies)
    page.paragraph((words.numerics(report), "yellow" if inexact else ""), lead=["numerics    "])
    if report.verification is not None:
        status = report.verification.status
        label = (status.ljust(12), "green" if status == "verified" else "yellow")
        page.paragraph(words.verification(report), lead=[label])


def draw_tensors(page: Page, title: str, source: str, tensors: list[TensorInfo]) -> None:
    """Tensors that differ only in their module, as in a stack of layers, share a line."""
    groups: dict[tuple[object, ...], list[TensorInfo]] = {}
    for tensor in tensors:
        key = (tensor.bytes, words.tensor_text(tensor), tensor.category, tensor.op, tensor.source)
        groups.setdefault(key, []).append(tensor)
    if groups:
        page.heading(title, source)
    for tensor, *alike in list(groups.values())[:TENSORS_SHOWN]:
        count = "" if tensor.bytes == tensors[-1].bytes else f"{len(alike)} "  # the list may end among them
        more = f", and {count}more like it" if alike else ""
        parts = (words.tensor_text(tensor), words.category_name(tensor.category))
        described = ", ".join(filter(None, parts)) + more
        page.paragraph(described, lead=[f"{format_size(tensor.bytes):>8}  "])
        if origin := words.origin_text(tensor):
            page.paragraph((origin, "dim"), indent=12)


def draw_findings(page: Page, findings: list[Finding], source: str) -> None:
    if findings:
        page.heading("Findings", source)
    for number, finding in enumerate(findings, start=1):
        page.paragraph((finding.title, "bold"), lead=[f"{number}. "])
        page.paragraph(finding.evidence, indent=5)
        if finding.remedy:
            page.paragraph(("Remedy: ", "cyan"), finding.remedy, indent=5)


def _draw_bench(page: Page, report: Report) -> None:
    if not report.bench:
        return
    page.heading("Bench", "each plan in a process of its own")
    header = [
        ("", "peak", "peak", "", "step", "step"),
        ("", "predicted", "measured", "error", "predicted", "measured"),
    ]
    rows: list[list[Cell]] = [[(title, "dim") for title in titles] for titles in header]
    for row in report.bench:
        cells = [cell.replace("out of memory", "no memory") for cell in words.bench_cells(row)]
        rows.append([row.name, *((cell, "" if row.outcome == "ran" else "yellow") for cell in cells)])
    page.table(rows, "<>>>>>")
    for row in report.bench:
        if row.detail or row.outcome == "out_of_memory":
            outcome = "ran out of memory. " if row.outcome == "out_of_memory" else ""
            page.paragraph((f"{row.name}: {outcome}{row.detail}", "dim"))


def draw_list(page: Page, title: str, items: list[str]) -> None:
    if items:
        page.heading(title)
    for item in items:
        page.paragraph(item, lead=["- "])
