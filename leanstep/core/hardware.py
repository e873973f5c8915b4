"""The device that a plan is made for. It need not be present."""

import platform
import sys
from dataclasses import dataclass
from typing import Literal

Kind = Literal["cuda", "cpu", "rocm", "xpu", "mps"]
Feature = Literal["virtual_memory", "wide_products", "wide_bf16_products", "bf16", "float64"]
_PINNABLE_UNDER_WSL = 2**30  # the most that its users report


def this_system() -> str:
    """The operating system as far as a GPU's driver cares: "windows", "wsl", or else "linux"."""
    if sys.platform == "win32":
        return "windows"
    return "wsl" if "microsoft" in platform.release().lower() else "linux"


@dataclass(frozen=True)
class Hardware:
    """A device's size, speed and abilities. Rates are per second, as large operators reach in practice."""

    kind: Kind
    name: str
    capacity_bytes: int
    fp32_flops: float
    half_flops: float
    memory_bandwidth: float
    link_bandwidth: float = 0.0
    tf32_flops: float = 0.0  # 0 where there is no TF32
    seconds_per_operator: float = 2e-5  # what the host spends on each operator
    context_bytes: int = 0  # the CUDA context and libraries, outside torch's allocator
    capability: tuple[int, int] = (0, 0)  # NVIDIA's only
    present: bool = False
    checked: bool = False  # predictions for it were compared with the real card
    multiprocessors: int = 0
    desktop_bytes: int = 0  # left to the desktop that an absent card may be driving
    system: str = ""  # empty for that of this machine
    index: int = 0  # among the devices that are present
    lacks: tuple[Feature, ...] = ()  # what failed when it was tried on the device
    pin_limit_bytes: int | None = None  # where pinning host memory was seen to stop

    @property
    def is_cuda(self) -> bool:
        """Whether it is an NVIDIA card. torch calls AMD's "cuda" too, but their kernels differ."""
        return self.kind == "cuda"

    @property
    def is_gpu(self) -> bool:
        return self.kind != "cpu"

    @property
    def device_type(self) -> str:
        return "cuda" if self.kind == "rocm" else self.kind

    @property
    def has_own_memory(self) -> bool:
        """Whether moving a tensor to the host makes room. A GPU that shares the host's memory has no link."""
        return self.is_gpu and self.link_bandwidth > 0

    @property
    def operating_system(self) -> str:
        return self.system or this_system()

    @property
    def spills(self) -> bool:
        """Whether the driver, rather than fail, lets allocations overflow into far slower memory."""
        return self.kind == "mps" or (self.is_gpu and self.operating_system != "linux")

    @property
    def pinnable_bytes(self) -> int | None:
        """How much host memory can be pinned; None if no limit is known."""
        is_guessed = self.is_gpu and not self.present and self.operating_system == "wsl"
        return _PINNABLE_UNDER_WSL if is_guessed else self.pin_limit_bytes

    @property
    def supports_bf16(self) -> bool:
        return "bf16" not in self.lacks and (not self.is_cuda or self.capability >= (8, 0))

    def has_wide_products(self, *, bf16: bool) -> bool:
        """Whether `torch.mm` multiplies half-precision matrices into float32, with `out_dtype`."""
        if bf16 and (not self.supports_bf16 or "wide_bf16_products" in self.lacks):
            return False
        return self.device_type == "cuda" and "wide_products" not in self.lacks
