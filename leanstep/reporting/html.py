"""A report as one HTML page, with no script and nothing to fetch."""

from functools import cache

import jinja2

from leanstep.reporting import charts, words
from leanstep.reporting.report import Report


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("leanstep.reporting", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(words=words, charts=charts)
    environment.filters.update(size=words.size_or_dash, seconds=words.seconds_or_dash, width=_width)
    return environment


def _width(part: int, whole: int) -> str:
    return f"{100 * max(0, part) / whole if whole else 0:.2f}%"


def _render(template: str, report: Report) -> str:
    columns = words.footprints(report)
    footprints = [footprint for _, footprint in columns]
    rows = words.ordered_strategies(report)
    sizes = [size for row in rows for size in (row.before_bytes, row.after_bytes) if size is not None]
    page = (
        _environment()
        .get_template(template)
        .render(
            report=report,
            columns=columns,
            categories=words.categories_in(*(footprint.by_category for footprint in footprints)),
            largest_category=max((size for f in footprints for size in f.by_category.values()), default=0),
            strategies=rows,
            largest_strategy=max(sizes, default=0),
            timelines=charts.timelines(report),
            plans=charts.plans_considered(report),
            modules=charts.module_tree(footprints),
        )
    )
    # Pure ASCII reads the same whichever encoding it is saved in.
    return page.encode("ascii", "xmlcharrefreplace").decode()


def render_html(report: Report) -> str:
    return _render("page.html.j2", report)


def render_fragment(report: Report) -> str:
    """For a notebook: its styles touch nothing outside it, and follow the notebook's text colour."""
    return _render("report.html.j2", report)
