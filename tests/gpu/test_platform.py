"""What is asked of the card that is present, against what it then does."""

import random

import pytest
import torch

from benchmarks.architectures import layers
from leanstep import _torch
from leanstep.backends.present import detect
from leanstep.backends.select import backend_for
from leanstep.cli.check import run_check
from leanstep.tracing.cuda.caching_allocator import CachingAllocator

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


def test_the_attention_kernel_is_torchs_own_choice_for_real_tensors():
    names = {0: "math", 1: "flash", 2: "efficient", 3: "cudnn"}
    grids = zip(layers.attention_grid("cpu"), layers.attention_grid("cuda"), strict=True)
    for number, (fake, real) in enumerate(grids):
        if number % 7 == 0:
            truth = names[torch._fused_sdp_choice(*real[:6], enable_gqa=real[6])]
            assert _torch.attention_kernel(CUDA, *fake[:6], enable_gqa=fake[6]) == truth


def test_trying_the_card_finds_what_it_has_and_leaves_the_allocator_as_it_was():
    before = _torch.allocator_settings()
    hardware = backend_for(detect(CUDA), CUDA).hardware
    assert ("wide_bf16_products" in hardware.lacks) == (hardware.capability < (8, 0))
    assert _torch.allocator_settings() == before
    if hardware.checked:
        assert hardware.lacks == () and hardware.pinnable_bytes is None


@pytest.mark.parametrize(
    "settings",
    ["max_split_size_mb:64", "roundup_power2_divisions:4", "roundup_power2_divisions:[8:2,32:1,>:8]"],
)
def test_the_allocator_model_follows_the_users_settings(settings):
    torch.cuda.init()
    torch._C._accelerator_setAllocatorSettings(settings)
    try:
        assert _torch.expandable_segments_wish() is None
        model, pick, live = CachingAllocator(), random.Random(0), []
        with torch.cuda.stream(torch.cuda.Stream()):  # whose pool is empty
            torch.cuda.empty_cache()
            before = torch.cuda.memory_reserved()
            for _ in range(400):
                if live and pick.random() < 0.4:
                    model.free(live.pop(pick.randrange(len(live)))[1])
                else:
                    size = int(2 ** pick.uniform(12, 27.5))
                    live.append((torch.empty(size, dtype=torch.uint8, device=CUDA), model.allocate(size)))
            assert model.reserved == pytest.approx(torch.cuda.memory_reserved() - before, rel=0.01)
    finally:
        torch._C._accelerator_setAllocatorSettings("")
        _torch.expandable_segments_wish()


def test_check_passes():
    result = run_check("cuda")
    assert result.passed, str(result)
