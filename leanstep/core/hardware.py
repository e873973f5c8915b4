"""The device that a plan is made for. It need not be present."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Hardware:
    """Rates are per second, and are what large operators reach in practice."""

    kind: Literal["cuda", "cpu"]
    name: str
    capacity_bytes: int
    fp32_flops: float
    half_flops: float
    memory_bandwidth: float
    link_bandwidth: float = 0.0
    tf32_flops: float = 0.0  # 0 where there is no TF32
    seconds_per_operator: float = 2e-5  # what the host spends on each operator
    context_bytes: int = 0  # the CUDA context and libraries, outside torch's allocator
    capability: tuple[int, int] = (0, 0)
    present: bool = False
    checked: bool = False  # predictions for it were compared with the real card

    @property
    def is_cuda(self) -> bool:
        return self.kind == "cuda"

    @property
    def supports_bf16(self) -> bool:
        return not self.is_cuda or self.capability >= (8, 0)
