"""What the planning process hands back. Reading it needs no torch."""

from dataclasses import dataclass

from leanstep.hardware import Hardware
from leanstep.report import Report


@dataclass(frozen=True)
class Planned:
    report: Report
    hardware: Hardware
    libraries: list[str]  # slow imports that the target needs, for the processes that follow
    needs_data: bool
