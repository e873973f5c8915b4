"""From what the user asked for to a device, its hardware and its backend."""

import torch

from leanstep.backends.backend import Backend
from leanstep.backends.calibration import calibrated
from leanstep.backends.cards import detect, find_card
from leanstep.backends.cuda import CudaBackend
from leanstep.core.errors import UsageError
from leanstep.core.hardware import Hardware

_BACKENDS: dict[str, type[Backend]] = {"cpu": Backend, "cuda": CudaBackend}


def resolve_device(device: torch.device | str | None) -> torch.device:
    try:
        where = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    except (RuntimeError, TypeError):
        raise UsageError(f"{device!r} is not a device. Use 'cpu', 'cuda' or 'cuda:1'.") from None
    if where.type != "cuda":
        return torch.device(where.type)
    if not torch.cuda.is_available():
        cause = "this build of torch has no CUDA" if torch.version.cuda is None else "torch finds no GPU"
        raise UsageError(
            f"CUDA was asked for, but {cause}. Use the CPU, or name a card to plan for, such as --gpu h100."
        )
    index = torch.cuda.current_device() if where.index is None else where.index
    if index >= torch.cuda.device_count():
        raise UsageError(
            f"There is no {where}: torch sees {torch.cuda.device_count()} GPU(s), counted from 0."
        )
    return torch.device("cuda", index)


def resolve_hardware(device: torch.device | str | None, gpu: str | None) -> Hardware:
    if gpu is not None and device is not None:
        raise UsageError("Give a device that is present or a card to plan for, not both.")
    return detect(resolve_device(device)) if gpu is None else find_card(gpu)


def backend_for(hardware: Hardware, device: torch.device | None = None) -> Backend:
    """The backend of the hardware, with measured rates if it is present. If not, one that only traces."""
    if not hardware.present:
        return Backend(hardware)
    device = device or resolve_device(hardware.kind)
    return _BACKENDS[device.type](calibrated(hardware, device), device)
