"""What kernel choices depend on, besides an operator's arguments."""

from typing import Any, NamedTuple

import torch

from leanstep.core.hardware import Hardware, Kind


class Target(NamedTuple):
    kind: Kind
    capability: tuple[int, int] = (0, 0)
    card: torch.device | None = None  # if it is present, so that torch can be asked what it would do
    has_flash: bool = True
    cudnn: bool = False
    tf32_convolutions: bool = False
    tf32_products: bool = False
    threads: int = 1
    cudnn_benchmark: bool = False

    @property
    def is_cuda(self) -> bool:
        return self.kind == "cuda"

    @property
    def is_gpu(self) -> bool:
        return self.kind != "cpu"

    def now(self) -> "Target":
        """The same device, under torch's present settings."""
        if not self.is_cuda:
            return self._replace(threads=torch.get_num_threads())
        backends: Any = torch.backends
        has_tf32 = self.capability >= (8, 0)
        return self._replace(
            cudnn=backends.cudnn.enabled,
            tf32_convolutions=has_tf32 and backends.cudnn.conv.fp32_precision == "tf32",
            tf32_products=has_tf32 and backends.cuda.matmul.fp32_precision == "tf32",
            cudnn_benchmark=backends.cudnn.enabled and backends.cudnn.benchmark,
        )


def target_for(hardware: Hardware) -> Target:
    if not hardware.is_cuda:
        return Target(hardware.kind).now()
    is_running = hardware.present and torch.cuda.is_initialized()
    card = torch.device("cuda", hardware.index) if is_running else None
    return Target("cuda", hardware.capability, card, has_flash_attention(hardware)).now()


def target_on(device: torch.device) -> Target:
    """The target of real tensors."""
    if device.type == "cuda" and not torch.version.hip:
        return Target("cuda", torch.cuda.get_device_capability(device)).now()
    kind: Any = "rocm" if device.type == "cuda" else device.type
    return Target(kind).now()


def has_flash_attention(hardware: Hardware) -> bool:
    """Whether the torch that would drive this card is built with it. None for Windows is."""
    is_this_build = hardware.present or (torch.backends.cuda.is_built() and not hardware.system)
    is_left_out = is_this_build and not torch.backends.cuda.is_flash_attention_available()
    return hardware.operating_system != "windows" and not is_left_out
