"""Page-locked host memory of exactly the size asked for. torch's own rounds up to a power of two."""

import contextlib
import mmap
import weakref

import torch

_PORTABLE = 1  # cudaHostRegisterPortable


class _Pages(mmap.mmap):
    address = 0  # set while the pages are locked
    device: torch.device

    def __del__(self) -> None:
        # CUDA may be gone already when the interpreter exits, or in a forked loader worker.
        with contextlib.suppress(Exception):
            if self.address:
                torch.cuda.synchronize(self.device)
                torch.cuda.cudart().cudaHostUnregister(self.address)


class Pinner:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.failed = False
        self._pinned: weakref.WeakSet[_Pages] = weakref.WeakSet()

    @property
    def pinned_bytes(self) -> int:
        return sum(map(len, self._pinned))

    def empty(self, size: int) -> torch.Tensor:
        """`size` bytes, in pageable memory if the system refuses to lock more."""
        if self.failed or not size:
            return torch.empty(size, dtype=torch.uint8)
        private = {"flags": mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS} if hasattr(mmap, "MAP_PRIVATE") else {}
        pages = _Pages(-1, size, **private)
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        # Touching the pages on all cores is quicker than leaving it to the driver.
        memory = torch.frombuffer(pages, dtype=torch.uint8).zero_()
        if self._lock(memory.data_ptr(), size):
            pages.address, pages.device = memory.data_ptr(), self.device
            self._pinned.add(pages)
        else:
            self.failed = True
        return memory

    def _lock(self, address: int, size: int) -> bool:
        if int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE)) == 0:
            return True
        # The next kernel launch would report the error as its own.
        with contextlib.suppress(RuntimeError):
            torch.zeros(1, device=self.device).add_(1)
        return False
