"""What kernel choices depend on, besides an operator's arguments."""

from typing import Any, NamedTuple

import torch


class Target(NamedTuple):
    is_cuda: bool
    capability: tuple[int, int] = (0, 0)
    cudnn: bool = False
    tf32_convolutions: bool = False
    tf32_products: bool = False
    threads: int = 1
    cudnn_benchmark: bool = False


def current_target(is_cuda: bool, capability: tuple[int, int]) -> Target:
    """The device, under torch's present settings."""
    if not is_cuda:
        return Target(False, threads=torch.get_num_threads())
    backends: Any = torch.backends
    has_tf32 = capability >= (8, 0)
    return Target(
        True,
        capability,
        cudnn=backends.cudnn.enabled,
        tf32_convolutions=has_tf32 and backends.cudnn.conv.fp32_precision == "tf32",
        tf32_products=has_tf32 and backends.cuda.matmul.fp32_precision == "tf32",
        cudnn_benchmark=backends.cudnn.enabled and backends.cudnn.benchmark,
    )
