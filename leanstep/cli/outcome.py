"""What the planning process hands back. Reading it needs no torch."""

from dataclasses import dataclass

from leanstep.core.hardware import Hardware
from leanstep.reporting.report import Report


@dataclass(frozen=True)
class Planned:
    report: Report
    hardware: Hardware
    libraries: list[str]  # slow imports that the target needs, for the processes that follow
    needs_data: bool
