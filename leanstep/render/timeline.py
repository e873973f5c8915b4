"""A small chart of memory over one step, for the terminal."""

import itertools

from leanstep.render.page import Cell, Page
from leanstep.render.words import fitting_phase_name
from leanstep.report import Footprint, TimelinePoint
from leanstep.units import format_size

HEIGHT = 5
_AXIS_WIDTH, _GAP = 11, 3
_PHASE_STYLES = {"forward": "cyan", "backward": "blue", "optimizer": "magenta"}


def resample(points: list[TimelinePoint], count: int) -> list[tuple[str, int]]:
    """The phase and height of each column. A column shows its highest point, so no peak is lost."""
    totals = [(point.phase, sum(point.by_category.values())) for point in points]
    starts = [column * len(totals) // count for column in range(count + 1)]
    return [
        max(totals[start : max(end, start + 1)], key=lambda total: total[1])
        for start, end in itertools.pairwise(starts)
    ]


def draw_timelines(page: Page, charts: list[tuple[str, Footprint]], budget: int | None = None) -> None:
    """Side by side, on one scale, with the budget as a dotted line where it is in range."""
    charts = [(title, footprint) for title, footprint in charts if footprint.timeline]
    if not charts:
        return
    width = (page.width - _AXIS_WIDTH - _GAP * (len(charts) - 1)) // len(charts) - 1
    columns = [resample(footprint.timeline, width) for _, footprint in charts]
    top = max(size for chart in columns for _, size in chart) or 1
    budget_row = int(budget * HEIGHT / top) if budget and budget < top else None
    sources = " and ".join(dict.fromkeys(footprint.source for _, footprint in charts))
    dotted = "" if budget_row is None else "; the dots mark the budget"
    page.heading("Memory over one step", sources + dotted)
    if len(charts) > 1:
        page.line(" " * _AXIS_WIDTH, *((title.ljust(width + _GAP), "dim") for title, _ in charts))
    for row in reversed(range(HEIGHT)):
        label = top if row == HEIGHT - 1 else budget if row == budget_row else None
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
