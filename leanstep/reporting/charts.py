"""The geometry of the HTML page's pictures. The template turns it into SVG."""

import itertools
import math
from dataclasses import dataclass, field

from leanstep.core.figures import Candidate, Footprint
from leanstep.reporting import words
from leanstep.reporting.report import Report
from leanstep.reporting.timeline import balanced
from leanstep.units import format_seconds, format_size

HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 230, 62, 14, 10, 26
FLOOR = HEIGHT - BOTTOM
_LETTER_WIDTH = 6.5


@dataclass
class Chart:
    """A frame whose height is memory."""

    title: str
    width: int
    top_bytes: float
    budget: int
    areas: list[tuple[str, str]] = field(default_factory=list)  # category, polygon
    dividers: list[float] = field(default_factory=list)
    labels: list[tuple[float, str]] = field(default_factory=list)  # along the bottom
    dots: list[tuple[float, float, Candidate, str]] = field(default_factory=list)  # with a CSS class

    def x(self, fraction: float) -> float:
        return round(LEFT + fraction * (self.width - LEFT - RIGHT), 1)

    def y(self, size: float) -> float:
        return round(FLOOR - size / self.top_bytes * (FLOOR - TOP), 1)

    @property
    def grid(self) -> list[tuple[float, str]]:
        unit = 1024 ** int(math.log(self.top_bytes, 1024))
        return [(self.y(tick * unit), _round_size(tick * unit)) for tick in _ticks(self.top_bytes / unit)]


def _round_size(size: float) -> str:
    number, unit = format_size(size).split()
    return f"{float(number):g} {unit}" if size else "0"


def _ticks(top: float) -> list[float]:
    power = 10 ** math.floor(math.log10(top / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if top / (power * factor) <= 5)
    return [step * index for index in range(int(top / step) + 1)]


def _top(highest: int, budget: int) -> float:
    """Room for the budget too, unless that would flatten everything else."""
    return 1.08 * max(1, highest, budget if budget < 2 * highest else 0)


def timelines(report: Report) -> list[Chart]:
    shown = [(title, footprint) for title, footprint in words.footprints(report) if footprint.timeline]
    highest = max((sum(p.by_category.values()) for _, f in shown for p in f.timeline), default=0)
    top, width = _top(highest, report.budget_bytes), 900 // max(1, len(shown))
    return [
        _stack(Chart(f"{title} ({footprint.source})", width, top, report.budget_bytes), footprint)
        for title, footprint in shown
    ]


def _stack(chart: Chart, footprint: Footprint) -> Chart:
    points = balanced(footprint.timeline)
    edges = [chart.x(index / len(points)) for index in range(len(points) + 1)]

    def outline(heights: list[int]) -> list[str]:
        return [
            f"{x},{chart.y(size)}" for index, size in enumerate(heights) for x in edges[index : index + 2]
        ]

    below = [0] * len(points)
    for category in words.categories_in(*(point.by_category for point in points)):
        above = [size + point.by_category.get(category, 0) for size, point in zip(below, points, strict=True)]
        chart.areas.append((category, " ".join(outline(above) + outline(below)[::-1])))
        below = above
    start = 0
    for phase, run in itertools.groupby(point.phase for point in points):
        end = start + len(list(run))
        name = words.fitting_phase_name(phase, int((edges[end] - edges[start]) / _LETTER_WIDTH))
        chart.labels.append(((edges[start] + edges[end]) / 2, name))
        chart.dividers += [edges[start]] if start else []
        start = end
    return chart


def categories_drawn(charts: list[Chart]) -> list[str]:
    return words.categories_in({category: 1 for chart in charts for category, _ in chart.areas})


def plans_considered(report: Report) -> Chart | None:
    candidates = [c for c in report.candidates if math.isfinite(c.step_seconds)]
    if len(candidates) < 2:
        return None
    top = _top(max(candidate.peak_bytes for candidate in candidates), report.budget_bytes)
    chart = Chart("peak memory against step time", 900, top, report.budget_bytes)
    slowest = 1.08 * max(candidate.step_seconds for candidate in candidates) or 1.0
    chart.labels = [
        (chart.x(tick / slowest), format_seconds(tick) if tick else "0") for tick in _ticks(slowest)
    ]
    for candidate in sorted(candidates, key=lambda candidate: is_chosen(candidate, report)):
        kind = "chosen" if is_chosen(candidate, report) else "fits" if candidate.fits else "over"
        chart.dots.append(
            (chart.x(candidate.step_seconds / slowest), chart.y(candidate.peak_bytes), candidate, kind)
        )
    return chart


def is_chosen(candidate: Candidate, report: Report) -> bool:
    chosen = report.chosen
    peaks = (chosen.peak_allocated_bytes, chosen.peak_reserved_bytes)
    return candidate.peak_bytes in peaks and candidate.step_seconds == chosen.step_seconds


@dataclass
class ModuleNode:
    name: str
    sizes: list[int]  # one for each footprint, of this module and all below it
    children: dict[str, "ModuleNode"] = field(default_factory=dict)


def module_tree(footprints: list[Footprint]) -> ModuleNode:
    root = ModuleNode("whole step", [0] * len(footprints))
    for column, footprint in enumerate(footprints):
        for path, size in footprint.by_module.items():
            node = root
            node.sizes[column] += size
            for name in path.split(".") if path else ["outside any submodule"]:
                node = node.children.setdefault(name, ModuleNode(name, [0] * len(footprints)))
                node.sizes[column] += size
    _tidy(root)
    return root


def _tidy(node: ModuleNode) -> None:
    """Largest first, but lists in order. A module that only passes on to one child shares its line."""
    for child in node.children.values():
        while len(child.children) == 1 and (only := next(iter(child.children.values()))).sizes == child.sizes:
            child.name, child.children = f"{child.name}.{only.name}", only.children
        _tidy(child)
    numbered = all(name.isdecimal() for name in node.children)
    order = sorted(node.children, key=lambda name: int(name) if numbered else -node.children[name].sizes[0])
    node.children = {name: node.children[name] for name in order}
