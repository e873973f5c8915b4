"""What `leanstep check` found, as plain text to paste or as JSON. It names no user, host or path."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Literal

from leanstep.units import format_size


@dataclass
class CheckRow:
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str = ""
    predicted_bytes: int | None = None
    measured_bytes: int | None = None
    weights_error: float | None = None  # the distance from the plain loop's, over how far those moved


@dataclass
class CheckResult:
    machine: dict[str, str]
    rows: list[CheckRow]
    seconds: float

    @property
    def passed(self) -> bool:
        return all(row.status != "failed" for row in self.rows)

    def to_json(self) -> str:
        return json.dumps({"passed": self.passed} | dataclasses.asdict(self), indent=2)

    def __str__(self) -> str:
        lines = [f"{name:<12}{value}" for name, value in self.machine.items()]
        lines += ["", f"{'':<26}{'':<8}{'predicted':>11}{'measured':>11}{'weights':>9}"]
        for row in self.rows:
            sizes = (row.predicted_bytes, row.measured_bytes)
            figures = "".join(f"{'' if size is None else format_size(size):>11}" for size in sizes)
            figures += "" if row.weights_error is None else f"{row.weights_error:>9.0e}"
            status = row.status.upper() if row.status == "failed" else row.status
            lines.append(f"{row.name:<26}{status:<8}{figures.rstrip()}  {row.detail}".rstrip())
        failed = sum(row.status == "failed" for row in self.rows)
        verdict = f"{failed} failed. Please paste all of this into a bug report." if failed else "All passed."
        legend = (
            "Peaks are in allocated bytes. Weights: their distance from the plain loop's, over its progress."
        )
        return "\n".join([*lines, "", legend, f"{verdict} It took {self.seconds:.0f} s, and sent nothing."])
