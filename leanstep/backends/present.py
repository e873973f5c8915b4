"""Describe the device that is present, from what torch says of it."""

import dataclasses
import functools
import math
import re
import time

import torch

from leanstep.backends.cards import all_cards, cards_named
from leanstep.backends.host import total_host_bytes
from leanstep.core.errors import UsageError
from leanstep.core.hardware import Hardware, Kind, this_system


def detect(device: torch.device) -> Hardware:
    """The hardware behind a device. Its capacity is all of its memory, not what is free."""
    if device.type == "cpu":
        fp32, half = _cpu_flops(torch.get_num_threads())
        bandwidth = min(8e9 * torch.get_num_threads(), 60e9)
        return Hardware("cpu", "CPU", total_host_bytes(), fp32, half, bandwidth, present=True)
    if device.type == "mps":
        return _unlisted("mps", "Apple GPU", torch.mps.recommended_max_memory(), device, is_integrated=True)
    if device.type == "xpu":
        intel = torch.xpu.get_device_properties(device)
        is_integrated = getattr(intel, "is_integrated_gpu", False)  # which older torch does not tell
        return _unlisted("xpu", intel.name, intel.total_memory, device, is_integrated=is_integrated)
    if device.type != "cuda":
        raise UsageError(
            f"leanstep works on CUDA, ROCm, XPU, MPS and the CPU, not on {device.type!r}. "
            "Pass device='cpu' to train there."
        )
    found = torch.cuda.get_device_properties(device)
    is_integrated = bool(getattr(found, "is_integrated", False))
    if torch.version.hip:  # its `major` and `minor` are a gfx number, and no compute capability
        return _unlisted("rocm", found.name, found.total_memory, device, is_integrated=is_integrated)
    capability, cards = (found.major, found.minor), all_cards()
    _check_build(found.name, capability)

    def distance(card: Hardware) -> tuple[float, int]:
        generations = abs(card.capability[0] - found.major) + abs(card.capability[1] - found.minor) / 10
        return generations, abs(card.capacity_bytes - found.total_memory)

    named = cards_named(found.name, cards)
    nearest = min(named or cards, key=distance)
    return dataclasses.replace(
        nearest,
        name=found.name,
        capacity_bytes=found.total_memory,
        capability=capability,
        link_bandwidth=0.0 if is_integrated else nearest.link_bandwidth,
        present=True,
        checked=bool(named) and nearest.checked and this_system() == "linux",
        desktop_bytes=0,  # the driver says what is free
        system="",
        index=_index(device),
    )


def _index(device: torch.device) -> int:
    if device.index is None and device.type != "mps":
        return int(torch.get_device_module(device.type).current_device())
    return device.index or 0


def _unlisted(kind: Kind, name: str, capacity: int, device: torch.device, *, is_integrated: bool) -> Hardware:
    """A GPU with no row in the table. Its rates are those of a modest card, until they are measured."""
    link = 0.0 if is_integrated else 12e9
    return Hardware(kind, name, capacity, 5e12, 1e13, 2e11, link, present=True, index=_index(device))


def build_for(capability: tuple[int, int]) -> str:
    """Which of torch's builds a card needs, if not just any."""
    if capability < (7, 5):
        return "a build of torch for CUDA 12.6"
    return "a build of torch for CUDA 12.8 or later" if capability >= (10, 0) else ""


def _check_build(name: str, capability: tuple[int, int]) -> None:
    """Refuse a torch with no code for the card, whose first kernel would fail with "no kernel image"."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # Machine code runs on later cards of its own generation, and PTX on all later ones.
    runs = (
        (int(major), int(minor)) <= capability and (form == "compute" or int(major) == capability[0])
        for form, major, minor in built
    )
    if built and not any(runs):
        raise UsageError(
            f"torch {torch.__version__} has no kernels for the {name} (sm_{capability[0]}{capability[1]}). "
            f"Install {build_for(capability) or 'a build that has'}, or pass device='cpu'."
        )


@functools.cache
def _cpu_flops(threads: int) -> tuple[float, float]:
    """Times a few small products. bf16 may be several times faster than fp32, or a hundred times slower."""

    def rate(dtype: torch.dtype, side: int) -> float:
        matrix = torch.ones(side, side, dtype=dtype, device="cpu")
        fastest = math.inf
        for _ in range(4):
            start = time.perf_counter()
            torch.mm(matrix, matrix)
            fastest = min(fastest, time.perf_counter() - start)
        return 2.0 ** round(math.log2(2 * side**3 / fastest))  # coarse, so that plans repeat

    with torch.autocast("cpu", enabled=False):
        return rate(torch.float32, 256), rate(torch.bfloat16, 192)
