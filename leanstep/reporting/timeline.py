"""A small chart of memory over one step, for the terminal."""

import itertools

from leanstep.core.figures import Footprint, TimelinePoint
from leanstep.reporting.page import Cell, Page
from leanstep.reporting.words import fitting_phase_name
from leanstep.units import format_size

HEIGHT = 5
_AXIS_WIDTH, _GAP = 11, 3
_PHASE_STYLES = {"forward": "cyan", "backward": "blue", "optimizer": "magenta"}


def _total(point: TimelinePoint) -> int:
    return sum(point.by_category.values())


def resample(points: list[TimelinePoint], count: int) -> list[TimelinePoint]:
    """Each new point is the highest of those it stands for, so no peak is lost."""
    starts = [column * len(points) // count for column in range(count + 1)]
    return [max(points[start : max(end, start + 1)], key=_total) for start, end in itertools.pairwise(starts)]


def balanced(points: list[TimelinePoint]) -> list[TimelinePoint]:
    """Points follow allocations and not time, so an update in many slices would crowd out the rest."""
    passes = sum(point.phase != "optimizer" for point in points)
    runs = [list(run) for _, run in itertools.groupby(points, lambda point: point.phase)]
    updates = sum(run[0].phase == "optimizer" for run in runs)
    if not passes or not updates:
        return points
    room = max(1, passes // 4 // updates)
    return [point for run in runs for point in (resample(run, room) if run[0].phase == "optimizer" else run)]


def draw_timelines(page: Page, charts: list[tuple[str, Footprint]], budget: int | None = None) -> None:
    """Side by side, on one scale, with the budget as a dotted line where it is in range."""
    charts = [(title, footprint) for title, footprint in charts if footprint.timeline]
    if not charts:
        return
    width = (page.width - _AXIS_WIDTH - _GAP * (len(charts) - 1)) // len(charts) - 1
    columns = [[(p.phase, _total(p)) for p in resample(balanced(f.timeline), width)] for _, f in charts]
    top = max(size for chart in columns for _, size in chart) or 1
    budget_row = int(budget * HEIGHT / top) if budget and budget < top else None
    sources = " and ".join(dict.fromkeys(footprint.source for _, footprint in charts))
    dotted = "" if budget_row is None else "; the dots mark the budget"
    page.heading("Memory over one step", sources + dotted)
    if len(charts) > 1:
        page.line(" " * _AXIS_WIDTH, *((title.ljust(width + _GAP), "dim") for title, _ in charts))
    for row in reversed(range(HEIGHT)):
        label = budget if row == budget_row else top if row == HEIGHT - 1 else None
        cells: list[Cell] = [((format_size(label) if label else "").rjust(_AXIS_WIDTH - 1) + " ", "dim")]
        for chart in columns:
            cells += [_cell(page, phase, size * HEIGHT / top, row, budget_row) for phase, size in chart]
            cells.append(" " * _GAP)
        page.line(*cells)
    page.line(" " * _AXIS_WIDTH, *(cell for chart in columns for cell in (*_phase_strip(chart), " " * _GAP)))


def _cell(page: Page, phase: str, height: float, row: int, budget_row: int | None) -> Cell:
    eighths = min(8, max(round((height - row) * 8), 1 if row == 0 and height else 0))
    if eighths:
        return (" ▁▂▃▄▅▆▇█" if page.unicode else " ___==###")[eighths], _PHASE_STYLES.get(phase, "")
    return ("·" if page.unicode else ".", "dim") if row == budget_row else " "


def _phase_strip(chart: list[tuple[str, int]]) -> list[Cell]:
    cells: list[Cell] = []
    runs = [(phase, len(list(run))) for phase, run in itertools.groupby(phase for phase, _ in chart)]
    for index, (phase, room) in enumerate(runs, start=1):
        name = fitting_phase_name(phase, room if index == len(runs) else max(1, room - 1))
        cells.append((name.ljust(room), _PHASE_STYLES.get(phase, "dim")))
    return cells
