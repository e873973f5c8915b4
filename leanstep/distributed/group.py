"""The ranks of a job as one step sees them, and a stand-in for them that sends nothing."""

from typing import TypeVar

from torch import Tensor

from leanstep.backends.backend import size_of
from leanstep.core import tracer
from leanstep.core.hardware import Hardware

T = TypeVar("T")
_CPU_BANDWIDTH = 1e9  # gloo, between processes of one machine
_LATENCY = 2e-5


def row_span(rows: int, count: int, rank: int) -> tuple[int, int]:
    """The first row and the number of rows that a rank holds. This is FSDP2's rule."""
    size = -(-rows // count)
    start = min(rows, rank * size)
    return start, min(size, rows - start)


class Group:
    """Takes every other rank to be like this one. It is the first, which holds the most rows."""

    rank = 0
    idle = False  # this rank has no rows in the present step, and runs borrowed ones that do not count

    def __init__(self, count: int, hardware: Hardware) -> None:
        self.count, self.hardware = count, hardware
        self.working = count  # ranks that are not idle

    def gather(self, topic: str, value: T) -> list[T]:
        """Every rank's value. All must have come to the same topic."""
        return [value] * self.count

    def meet(self, topic: str) -> None:
        """Goes before each run of collectives: past this point no rank has failed or gone another way."""
        self.gather(topic, None)

    def own_rows(self, tensor: Tensor) -> Tensor:
        return tensor.narrow(0, *row_span(len(tensor), self.count, self.rank))

    def seconds(self, size: int) -> float:
        """To gather or to scatter this many bytes around a ring. Summing them takes twice as long."""
        bandwidth = self.hardware.link_bandwidth or _CPU_BANDWIDTH
        return _LATENCY + size * (self.count - 1) / self.count / bandwidth

    def add_up(self, tensor: Tensor) -> None:
        tracer.note("busy", 2 * self.seconds(size_of(tensor)))

    def join_rows(self, whole: Tensor) -> None:
        """Each rank has filled its own rows. Afterwards all have all of them."""
        tracer.note("busy", self.seconds(size_of(whole)))

    def copy_from_main(self, tensor: Tensor) -> None:
        tracer.note("busy", self.seconds(size_of(tensor)))
