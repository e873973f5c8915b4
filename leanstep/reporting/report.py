"""The report, which reads and writes itself as JSON, and the error that carries one."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from leanstep.core.errors import LeanstepError, UsageError
from leanstep.core.figures import (
    BatchScaling,
    BenchRow,
    Candidate,
    Finding,
    Footprint,
    StrategyRow,
    TensorInfo,
    Verification,
)
from leanstep.core.hardware import Kind
from leanstep.core.plain import from_plain
from leanstep.core.plans import Plan

REPORT_SCHEMA = 1


@dataclass
class Report:
    fits: bool
    budget_bytes: int
    plan: dict[str, Any]
    baseline: Footprint
    chosen: Footprint
    device: str = ""
    device_kind: Kind = "cpu"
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
    condition: str = ""  # what must still be shown for `fits` to hold

    def to_dict(self) -> dict[str, Any]:
        return {"schema": self.schema} | dataclasses.asdict(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def to_html(self) -> str:
        from leanstep.reporting.html import render_html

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
        from leanstep.reporting.terminal import render_text

        return render_text(self)

    def __rich__(self) -> Any:
        from leanstep.reporting.terminal import renderable

        return renderable(self)

    def _repr_html_(self) -> str:
        from leanstep.reporting.html import render_fragment

        return render_fragment(self)


class DoesNotFitError(LeanstepError):
    """No plan fits the budget. `report` says what holds the memory, unless no step could be measured."""

    def __init__(self, message: str, report: Report | None) -> None:
        super().__init__(message)
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.report)
