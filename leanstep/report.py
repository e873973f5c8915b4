"""The report: plain data that holds no tensors, and reads and writes itself as JSON."""

import dataclasses
import json
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from leanstep.errors import UsageError
from leanstep.plans import Plan

REPORT_SCHEMA = 1
Source = Literal["predicted", "measured"]
Status = Literal["chosen", "not_needed", "rejected", "unavailable"]
Numerics = Literal["identical", "reordered_sums", "other_random_draws", "lower_precision", "inexact"]
T = TypeVar("T")


@dataclass
class TensorInfo:
    bytes: int
    shape: list[int]
    dtype: str
    category: str
    op: str
    module: str
    source: str


@dataclass
class TimelinePoint:
    """The highest moment of one stretch of the step."""

    phase: str
    by_category: dict[str, int]


@dataclass
class Footprint:
    source: Source
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    host_bytes: int = 0
    peak_phase: str = ""
    by_category: dict[str, int] = field(default_factory=dict)  # alive at the peak
    by_module: dict[str, int] = field(default_factory=dict)  # alive at the peak; "" is the root
    by_phase: dict[str, int] = field(default_factory=dict)  # the peak of each phase
    at_rest_bytes: list[int] = field(default_factory=list)  # before step 1, then after each step
    timeline: list[TimelinePoint] = field(default_factory=list)  # the last step
    step_seconds: float | None = None


@dataclass
class StrategyRow:
    """Chosen rows form a chain: each one's "before" is the previous one's "after"."""

    name: str
    status: Status
    reason: str
    before_bytes: int | None = None
    after_bytes: int | None = None
    before_seconds: float | None = None
    after_seconds: float | None = None
    numerics: Numerics = "identical"
    in_total: bool = True  # False for set_to_none, which is torch's default already
    source: Source = "predicted"


@dataclass
class Finding:
    kind: str
    title: str
    evidence: str
    remedy: str


@dataclass
class Verification:
    status: Literal["verified", "unverified"]
    detail: str  # what was compared, or why nothing was
    difference: float | None = None  # relative, of the gradients, at the user's own precision
    precision_difference: float | None = None


@dataclass
class BatchScaling:
    """The baseline's peak, split into what grows with the batch and what does not."""

    batch_size: int
    fixed_bytes: int
    bytes_per_row: int
    largest_plain: int | None = None  # None: no limit was found
    largest_with_strategies: int | None = None


@dataclass
class Candidate:
    """A plan that the search tried."""

    summary: str
    peak_bytes: int
    step_seconds: float
    fits: bool


@dataclass
class BenchRow:
    """One plan, run in a process of its own."""

    name: str
    plan: dict[str, Any]
    outcome: Literal["ran", "out_of_memory", "failed"]
    detail: str = ""
    predicted: Footprint | None = None
    measured: Footprint | None = None


@dataclass
class Report:
    fits: bool
    budget_bytes: int
    plan: dict[str, Any]
    baseline: Footprint
    chosen: Footprint
    device: str = ""
    device_kind: Literal["cuda", "cpu"] = "cpu"
    margin_bytes: int = 0
    shortfall_bytes: int = 0
    host_limit_bytes: int | None = None
    ranks: int = 1  # memory figures are per rank
    measured: Footprint | None = None  # from the trainer's first real steps under the plan
    strategies: list[StrategyRow] = field(default_factory=list)
    largest_tensors: list[TensorInfo] = field(default_factory=list)  # at the baseline's peak
    chosen_largest_tensors: list[TensorInfo] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    verification: Verification | None = None
    batch: BatchScaling | None = None
    candidates: list[Candidate] = field(default_factory=list)
    bench: list[BenchRow] = field(default_factory=list)
    snippet: str = ""  # the lines to paste into the user's script
    schema: int = REPORT_SCHEMA

    def to_dict(self) -> dict[str, Any]:
        return {"schema": self.schema} | dataclasses.asdict(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def to_html(self) -> str:
        from leanstep.render.html import render_html

        return render_html(self)

    @classmethod
    def from_dict(cls, data: Any) -> "Report":
        if not isinstance(data, Mapping) or "schema" not in data:
            raise UsageError("This is not a leanstep report. Write one with `leanstep plan FILE --json`.")
        if data["schema"] != REPORT_SCHEMA:
            raise UsageError(
                f"This report has format {data['schema']!r}, and this leanstep reads format "
                f"{REPORT_SCHEMA}. Upgrade leanstep."
            )
        try:
            report: Report = from_plain(cls, data)
        except (TypeError, AttributeError) as error:
            raise UsageError(f"The report is damaged ({error}). Write it again with --json.") from None
        Plan.load(report.plan)
        return report

    @classmethod
    def load(cls, path: str | Path) -> "Report":
        try:
            data = json.loads(Path(path).read_bytes())
        except (OSError, ValueError) as error:
            raise UsageError(
                f"Cannot read the report {path}: {error}. Write one with `leanstep plan FILE --json`."
            ) from None
        return cls.from_dict(data)

    def __str__(self) -> str:
        from leanstep.render.terminal import render_text

        return render_text(self)

    def __rich__(self) -> Any:
        from leanstep.render.terminal import renderable

        return renderable(self)

    def _repr_html_(self) -> str:
        from leanstep.render.html import render_fragment

        return render_fragment(self)


def from_plain(kind: type[T] | Any, value: Any) -> T:
    """Rebuild nested dataclasses from parsed JSON, checking types. Unknown keys are ignored."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    result: Any = value
    if origin in (types.UnionType, typing.Union):
        result = None if value is None else from_plain(arguments[0], value)
    elif origin is list:
        result = [from_plain(arguments[0], item) for item in value]
    elif origin is dict:
        result = {key: from_plain(arguments[1], item) for key, item in value.items()}
    elif dataclasses.is_dataclass(kind) and isinstance(kind, type):
        hints = typing.get_type_hints(kind)
        result = kind(**{key: from_plain(hints[key], item) for key, item in value.items() if key in hints})
    elif kind in (int, float, str, bool) and not isinstance(value, int | float if kind is float else kind):
        raise TypeError(f"{value!r} is no {kind.__name__}")
    elif origin is Literal and value not in arguments:
        raise TypeError(f"{value!r} is not one of {arguments}")
    return result
