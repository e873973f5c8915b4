"""Who holds the card's memory, as the driver and torch's allocator tell it."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from leanstep.units import MIB

_PROBE_BYTES = 38 * MIB  # whole pages, and a size that little else asks for


@dataclass
class CardMemory:
    """Who holds `used_bytes`. None means unknown, and what is unknown counts as unexplained."""

    source: str  # "NVML", or "CUDA" where NVML gives nothing
    total_bytes: int
    used_bytes: int
    live_tensor_bytes: int
    fragmented_bytes: int  # free, but in segments that also hold a tensor
    cached_bytes: int  # free, in segments that empty_cache() would give back
    context_bytes: int | None = None  # this process's memory outside torch's allocator
    driver_bytes: int | None = None
    other_process_bytes: int | None = None
    unexplained_bytes: int = 0
    other_processes: dict[int, int] = field(default_factory=dict)  # by the pid that NVML gives
    notes: list[str] = field(default_factory=list)

    @property
    def reserved_bytes(self) -> int:
        return self.live_tensor_bytes + self.fragmented_bytes + self.cached_bytes


class _NoFigures(Exception):
    """NVML cannot answer. The message says why, in words for the user."""


def read_card(device: torch.device) -> CardMemory:
    stats = torch.cuda.memory_stats(device)
    live, split, reserved = (
        stats.get(f"{name}_bytes.all.current", 0) for name in ("allocated", "inactive_split", "reserved")
    )
    card = CardMemory("NVML", 0, 0, live, split, reserved - live - split)
    try:
        with _opened(device) as (nvml, handle):
            _read_totals(card, nvml, handle)
            try:
                _read_processes(card, nvml, handle, device)
            except _NoFigures as reason:
                card.notes.append(f"{reason}, so this process's context and other processes are unexplained.")
    except _NoFigures as reason:
        free, card.total_bytes = torch.cuda.mem_get_info(device)
        card.source, card.used_bytes = "CUDA", card.total_bytes - free
        card.notes.append(f"{reason}, so the total is CUDA's, and all that is outside torch is unexplained.")
    known = (reserved, card.context_bytes, card.driver_bytes, card.other_process_bytes)
    card.unexplained_bytes = card.used_bytes - sum(size or 0 for size in known)
    if card.context_bytes is not None and abs(card.unexplained_bytes) > card.used_bytes / 100:
        card.notes.append(
            "The unexplained part may belong to processes that NVML does not list here, as in another "
            "container, or to one that allocated between two readings."
        )
    return card


@contextmanager
def _opened(device: torch.device) -> Iterator[tuple[Any, Any]]:
    try:
        import pynvml
    except ImportError:
        raise _NoFigures("nvidia-ml-py is not installed") from None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise _NoFigures(f"NVML did not start ({error})") from None
    try:
        yield pynvml, _handle(pynvml, device)
    except pynvml.NVMLError as error:
        raise _NoFigures(f"NVML has no memory figures for this device ({error})") from None
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()  # it counts its users, so anyone else's session goes on


def _handle(nvml: Any, device: torch.device) -> Any:
    """NVML's handle, by UUID: its indices ignore CUDA_VISIBLE_DEVICES and CUDA's own order."""
    uuid = str(torch.cuda.get_device_properties(device).uuid)
    try:
        return nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except nvml.NVMLError:
        return nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")


def _read_totals(card: CardMemory, nvml: Any, handle: Any) -> None:
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2)
        card.driver_bytes = memory.reserved
    except nvml.NVMLError:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
        card.notes.append("This driver does not say what it sets aside for itself.")
    card.total_bytes, card.used_bytes = memory.total, memory.total - memory.free


def _process_figures(nvml: Any, handle: Any) -> dict[int, int]:
    try:
        processes = list(nvml.nvmlDeviceGetComputeRunningProcesses(handle))
    except nvml.NVMLError as error:
        raise _NoFigures(f"NVML does not list processes here ({error})") from None
    if len({process.pid for process in processes}) < len(processes):
        raise _NoFigures("NVML gives several processes one pid here, as in some sandboxes")
    with suppress(nvml.NVMLError):
        processes += nvml.nvmlDeviceGetGraphicsRunningProcesses(handle)
    figures = {process.pid: process.usedGpuMemory for process in processes if process.usedGpuMemory}
    if not figures:
        raise _NoFigures("NVML gives no figures per process here, as in some containers, Windows and WSL")
    return figures


def _read_processes(card: CardMemory, nvml: Any, handle: Any, device: torch.device) -> None:
    figures, own = _process_figures(nvml, handle), os.getpid()
    if figures.get(own, -1) < card.reserved_bytes:
        # In a container, NVML gives the host's pids. Ours is the one that grows when we allocate.
        with _probe(device):
            during = _process_figures(nvml, handle)
        grown = [pid for pid, size in figures.items() if during.get(pid, 0) - size == _PROBE_BYTES]
        if len(grown) != 1 or figures[grown[0]] < card.reserved_bytes:
            raise _NoFigures("This process cannot be told from the others that NVML lists, as in a container")
        own = grown[0]
    card.context_bytes = figures.pop(own) - card.reserved_bytes
    card.other_processes, card.other_process_bytes = figures, sum(figures.values())


@contextmanager
def _probe(device: torch.device) -> Iterator[None]:
    """Hold a little memory straight from the driver, if it has any: torch would serve it from its cache."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        yield
        return
    pointer = ctypes.c_uint64()
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # makes the device's context current on this thread
        failed = driver.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(_PROBE_BYTES))
        try:
            yield
        finally:
            if not failed:
                driver.cuMemFree_v2(pointer)
