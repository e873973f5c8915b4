"""The limits that a plan must stay within."""

from dataclasses import dataclass

import torch

from leanstep.hardware import Hardware
from leanstep.host import available_host_bytes
from leanstep.units import MIB, parse_size

_HOST_SHARE = 0.9  # of what is free: the loader and the interpreter need some too
_LIBRARIES = 192 * MIB  # what cuBLAS and cuDNN take outside the allocator when they load


@dataclass(frozen=True)
class Limits:
    budget: int
    host: int | None = None
    taken: int = 0  # of the budget, by other tensors in this process or by other processes

    is_all_free: bool = False  # the budget is simply what was free, so no cap is needed

    @property
    def room(self) -> int:
        return max(1, self.budget - self.taken)


def free_bytes(hardware: Hardware, where: torch.device | None, held: int = 0) -> int:
    """What the allocator could reserve right now. `held` is the workload's own memory on the host."""
    if not hardware.is_cuda:
        return int(available_host_bytes() * _HOST_SHARE) + held
    if not hardware.present:
        return int((hardware.capacity_bytes - hardware.context_bytes) * 0.99)
    free, total = torch.cuda.mem_get_info(where)
    capped = int(torch.cuda.get_per_process_memory_fraction(where) * total)
    return max(1, min(free + torch.cuda.memory_reserved(where) - _LIBRARIES, capped))


def is_auto(budget: object) -> bool:
    return isinstance(budget, str) and budget.strip().lower() == "auto"


def resolve_limits(
    budget: object, host_memory: object, hardware: Hardware, where: torch.device | None, held: int = 0
) -> Limits:
    """A budget above what the device can give is lowered to that, so that "fits" stays true."""
    size = None if is_auto(budget) else parse_size(budget, whole=hardware.capacity_bytes)
    host = None if host_memory is None else parse_size(host_memory, what="host memory")
    if host is None and hardware.is_cuda and hardware.present:
        host = int(available_host_bytes() * _HOST_SHARE) + held
    free = free_bytes(hardware, where, held)
    return Limits(size or free, host, max(0, size - free) if size and hardware.is_cuda else 0, not size)
