"""The limits that a plan must stay within."""

from dataclasses import dataclass, replace

from leanstep.backends.backend import Backend
from leanstep.backends.host import usable_host_bytes
from leanstep.units import parse_size


@dataclass(frozen=True)
class Limits:
    budget: int
    host: int | None = None
    taken: int = 0  # of the budget, by other tensors in this process or by other processes

    is_all_free: bool = False  # the budget is simply what was free, and the driver enforces that

    @property
    def room(self) -> int:
        return max(1, self.budget - self.taken)


def least(everyone: list[Limits]) -> Limits:
    """The tightest of several ranks' limits."""
    host = min((limits.host for limits in everyone if limits.host is not None), default=None)
    return replace(min(everyone, key=lambda limits: limits.room), host=host)


def is_auto(budget: object) -> bool:
    return isinstance(budget, str) and budget.strip().lower() == "auto"


def resolve_limits(budget: object, host_memory: object, backend: Backend, held: int = 0) -> Limits:
    """A budget above what the device can give is lowered to that, so that "fits" stays true."""
    hardware = backend.hardware
    size = None if is_auto(budget) else parse_size(budget, whole=hardware.capacity_bytes)
    host = None if host_memory is None else parse_size(host_memory, what="host memory")
    if host is None and hardware.is_gpu and hardware.present:
        host = usable_host_bytes() + held
    free = backend.free_bytes(held)
    taken = max(0, size - free) if size and hardware.is_gpu else 0
    return Limits(size or free, host, taken, is_all_free=not size and not hardware.spills)
