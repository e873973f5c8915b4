"""Holds a plan's real step time against its prediction, and plans once more if that was far too low."""

import statistics
from dataclasses import replace
from typing import NamedTuple

from leanstep.core.hardware import Hardware
from leanstep.core.plans import Plan
from leanstep.core.trace import Trace
from leanstep.tracing.timing import step_seconds

TIMED_RUNS = range(20, 25)  # of a plan: by then nothing is starting up, and the run is worth another search
_FAR = 1.4  # nearer than this the plan stands, so that plans repeat from run to run
_FACTORS = (1.5, 2, 3, 4, 6)


class Verdict(NamedTuple):
    """What to plan again with: other rates, or the plan that was faster."""

    hardware: Hardware | None = None
    plan: Plan | None = None


class Pace:
    def __init__(self) -> None:
        self.is_settled = False
        self._times: list[float] = []
        self._timed: object = None
        self._first: tuple[Plan, float] | None = None

    def add(self, seconds: float, plan: Plan, trace: Trace, hardware: Hardware) -> Verdict | None:
        """Note the time of one of the `TIMED_RUNS`."""
        self._times = [*(self._times if self._timed is trace else ()), seconds]
        self._timed = trace
        if len(self._times) < len(TIMED_RUNS):
            return None
        measured, self._timed, self.is_settled = statistics.median(self._times), None, True
        if self._first is not None:
            return (
                Verdict(plan=self._first[0]) if measured > self._first[1] and plan != self._first[0] else None
            )
        if measured < _FAR * step_seconds(trace, hardware) or not (
            rates := _corrected(trace, hardware, measured)
        ):
            return None
        self._first, self.is_settled = (plan, measured), False
        return Verdict(hardware=rates)


def _corrected(trace: Trace, hardware: Hardware, measured: float) -> Hardware | None:
    """With the least slowing of the link or the host that explains the time; None if neither does."""
    for factor in _FACTORS:
        link = replace(hardware, link_bandwidth=hardware.link_bandwidth / factor)
        host = replace(hardware, seconds_per_operator=hardware.seconds_per_operator * factor)
        for slower in (link, host):
            if step_seconds(trace, slower) > 0.85 * measured:
                return slower
    return None
