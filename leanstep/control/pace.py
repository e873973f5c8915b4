"""Times a plan's real steps, and then one other plan's: a close rival, or the choice once more is known."""

import statistics
from dataclasses import replace
from typing import NamedTuple

from leanstep.core.hardware import Hardware
from leanstep.core.plans import Plan
from leanstep.core.trace import Trace
from leanstep.tracing.timing import step_seconds

TIMED_RUNS = range(20, 25)  # of a plan: by then nothing is starting up, and the run is worth another search
_FAR = 1.4  # times the prediction, from which on a rate is corrected
_SLOW = 1.1  # likewise, from which on a step that flushes the allocator's cache gets more room
_FASTER = 0.97  # of the first plan's time. Nearer than this the first stands, so that runs end alike
_FACTORS = (1.5, 2, 3, 4, 6)


class Verdict(NamedTuple):
    """What to plan again with: other rates, more room, the rival, or the plan that was faster."""

    hardware: Hardware | None = None
    plan: Plan | None = None
    needs_room: bool = False


class Pace:
    def __init__(self) -> None:
        self.is_settled = False
        self._times: list[float] = []
        self._timed: object = None
        self._first: tuple[Plan, float] | None = None

    def add(
        self,
        seconds: float,
        plan: Plan,
        trace: Trace,
        hardware: Hardware,
        rival: Plan | None = None,
        flushed: bool = False,
    ) -> Verdict | None:
        """Note the time of one of the `TIMED_RUNS`, and whether the allocator `flushed` its cache in it."""
        self._times = [*(self._times if self._timed is trace else ()), seconds]
        self._timed = trace
        if len(self._times) < len(TIMED_RUNS):
            return None
        measured, self._timed, self.is_settled = statistics.median(self._times), None, True
        if self._first is not None:
            first, time = self._first
            return Verdict(plan=first) if measured > _FASTER * time and plan != first else None
        predicted = step_seconds(trace, hardware)
        if flushed and measured >= _SLOW * predicted:
            verdict = Verdict(needs_room=True)
        elif measured >= _FAR * predicted and (rates := _corrected(trace, hardware, measured)):
            verdict = Verdict(hardware=rates)
        elif rival is not None:
            verdict = Verdict(plan=rival)
        else:
            return None
        self._first, self.is_settled = (plan, measured), False
        return verdict


def _corrected(trace: Trace, hardware: Hardware, measured: float) -> Hardware | None:
    """With the least slowing of the link or the host that explains the time; None if neither does."""
    for factor in _FACTORS:
        link = replace(hardware, link_bandwidth=hardware.link_bandwidth / factor)
        host = replace(hardware, seconds_per_operator=hardware.seconds_per_operator * factor)
        for slower in (link, host):
            if step_seconds(trace, slower) > 0.85 * measured:
                return slower
    return None
