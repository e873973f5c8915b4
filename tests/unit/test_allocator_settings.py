"""The allocator model under PYTORCH_ALLOC_CONF. tests/gpu compares it with the real one."""

import pytest
import torch

from leanstep.tracing.cuda.caching_allocator import CachingAllocator
from leanstep.units import MIB


@pytest.fixture
def allocator(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    return lambda settings: monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", settings) or CachingAllocator()


def test_a_block_above_max_split_size_is_kept_whole(allocator):
    model = allocator("max_split_size_mb:64")
    model.free(model.allocate(128 * MIB))
    model.allocate(30 * MIB)
    _, _, size = model.allocate(120 * MIB)
    assert (size, model.reserved) == (128 * MIB, 158 * MIB)


@pytest.mark.parametrize(
    ("divisions", "asked", "given"),
    [
        ("4", 1200, 1280),
        ("[256:1,512:2,>:8]", 300, 300),
        ("[256:1,512:2,>:8]", 600, 768),
        ("[256:1,>:8]", 1100, 1152),
    ],
)
def test_sizes_round_up_to_divisions_of_a_power_of_two(allocator, divisions, asked, given):
    _, _, size = allocator(f"roundup_power2_divisions:{divisions}").allocate(asked * MIB)
    assert size == given * MIB


def test_the_size_of_shared_segments_can_be_set(allocator):
    model = allocator("large_segment_size_mb:40")
    model.allocate(2 * MIB)
    assert model.reserved == 40 * MIB
