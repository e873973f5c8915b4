"""From what the user asked for to a device, its hardware and its backend."""

import torch
from torch import nn

from leanstep.backends.backend import HOST, Backend
from leanstep.backends.calibration import calibrated
from leanstep.backends.cards import find_card
from leanstep.backends.cuda import CudaBackend
from leanstep.backends.gpu import XpuBackend
from leanstep.backends.mps import MpsBackend
from leanstep.backends.present import detect
from leanstep.core.errors import UsageError
from leanstep.core.hardware import Hardware

_BACKENDS: dict[str, type[Backend]] = {"cuda": CudaBackend, "xpu": XpuBackend, "mps": MpsBackend}


def _is_available(kind: str) -> bool:
    return bool((torch.backends.mps if kind == "mps" else getattr(torch, kind)).is_available())


def _default_device(model: object) -> torch.device:
    """The GPU that the model is on already, or else the first kind that is present and can hold it."""
    weights = list(model.parameters()) if isinstance(model, nn.Module) else []
    if on_gpu := next((w.device for w in weights if w.device.type not in ("cpu", "meta")), None):
        return on_gpu
    has_doubles = any(weight.dtype in (torch.float64, torch.complex128) for weight in weights)
    kinds = (kind for kind in _BACKENDS if _is_available(kind) and (kind == "cuda" or not has_doubles))
    return torch.device(next(kinds, "cpu"))


def resolve_device(device: torch.device | str | None, model: object = None) -> torch.device:
    """The device to work on, with its index, as a tensor on it reports it."""
    try:
        where = _default_device(model) if device is None else torch.device(device)
    except (RuntimeError, TypeError):
        raise UsageError(
            f"{device!r} is not a device. Use 'cpu', 'cuda', 'cuda:1', 'mps' or 'xpu'."
        ) from None
    kind = where.type
    if kind not in _BACKENDS:
        return HOST if kind == "cpu" else where
    if not _is_available(kind):
        lacks_cuda = kind == "cuda" and not (torch.version.cuda or torch.version.hip)
        cause = "this build of torch has no CUDA" if lacks_cuda else "torch finds no such GPU"
        raise UsageError(
            f"{kind.upper()} was asked for, but {cause}. "
            "Use 'cpu', or name a card to plan for, such as --gpu h100."
        )
    module = getattr(torch, kind)
    index = where.index if where.index is not None else 0 if kind == "mps" else module.current_device()
    if index >= module.device_count():
        raise UsageError(
            f"There is no {where}: torch sees {module.device_count()} GPU(s), counted from 0. "
            "Use one of them, or 'cpu'."
        )
    return torch.device(kind, index)


def resolve_hardware(device: torch.device | str | None, gpu: str | None, model: object = None) -> Hardware:
    if gpu is not None and device is not None:
        raise UsageError("Give a device that is present or a card to plan for, not both.")
    return detect(resolve_device(device, model)) if gpu is None else find_card(gpu)


def backend_for(hardware: Hardware, device: torch.device | None = None) -> Backend:
    """The backend of the hardware, which is tried out if it is present. If not, one that only traces."""
    if not hardware.present or not hardware.is_gpu:
        return Backend(hardware)
    kind, device = (
        _BACKENDS[hardware.device_type],
        device or torch.device(hardware.device_type, hardware.index),
    )
    return kind(calibrated(kind, hardware, device), device)  # type: ignore[arg-type]
