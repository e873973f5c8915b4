"""The staging buffer of CUDA reductions. The sum behind a bias's gradient can take over 100 MiB."""

import math
from collections.abc import Sequence

from torch import Tensor

# The H100's. Other cards hold fewer threads, or hardly more, and then need no larger buffer.
MULTIPROCESSORS = 132
_RESIDENT_THREADS = MULTIPROCESSORS * 2048
_BLOCK_THREADS, _WARP = 512, 32
_FEWEST_VALUES, _MOST_VALUES = 16, 256  # for one thread


def _ceil(count: int, share: int) -> int:
    return -(-count // share)


def _power_of_two(count: int, limit: int) -> int:
    return min(limit, 1 << (max(count, 1).bit_length() - 1))


def _merged(dims: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Pairs of stride and size, fastest first, with neighbours joined."""
    merged: list[tuple[int, int]] = []
    for step, size in sorted(dims):
        if merged and merged[-1][0] * merged[-1][1] == step:
            merged[-1] = (merged[-1][0], merged[-1][1] * size)
        else:
            merged.append((step, size))
    return merged


def staging_bytes(source: Tensor, dims: Sequence[int] | int | None, accumulator_bytes: int) -> int:
    """The buffer's size, by the launch configuration that torch's reduction kernel chooses."""
    if not source.dim() or not source.numel():
        return 0
    chosen = [dims] if isinstance(dims, int) else dims or range(source.dim())
    summed = {dim % source.dim() for dim in chosen}
    axes = [(dim in summed, source.stride(dim), size) for dim, size in enumerate(source.shape) if size > 1]
    reduced = _merged([(step, size) for is_summed, step, size in axes if is_summed])
    kept = _merged([(step, size) for is_summed, step, size in axes if not is_summed])
    if not reduced or not kept or reduced[0][0] < kept[0][0]:
        return 0  # along the fastest dimension a block leaves one value, and the buffer is tiny
    inputs, outputs = math.prod(size for _, size in reduced), math.prod(size for _, size in kept)
    divisors = [kept[0][1], *(step for step, _ in reduced + kept[1:])]
    vector = math.gcd(4, *divisors) if kept[0][0] == 1 else 1
    threads = _BLOCK_THREADS // vector
    across = _power_of_two(outputs // vector, threads)
    height = min(_power_of_two(inputs, threads), threads // min(across, _WARP))
    width = min(across, threads // height)
    values, grid = _ceil(inputs, height), _ceil(outputs // vector, width)
    wanted_grid = _RESIDENT_THREADS // (width * height)
    if values < _MOST_VALUES or grid > wanted_grid:
        return 0
    splits = max(min(_ceil(wanted_grid, grid), _ceil(values, _FEWEST_VALUES)), _ceil(values, _MOST_VALUES))
    return accumulator_bytes * outputs * splits * width * vector if splits > 1 else 0
