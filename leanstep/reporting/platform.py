"""What the card, its operating system and the weights' type mean for a plan."""

from collections.abc import Iterator

import torch

from leanstep import _torch
from leanstep.backends.present import build_for
from leanstep.backends.segments import why_fixed_segments
from leanstep.core.figures import Finding
from leanstep.core.hardware import Hardware
from leanstep.runtime.workload import Workload
from leanstep.tracing.target import has_flash_attention
from leanstep.units import format_size

_SMALLEST_FP16 = 2**-24
_SYSTEMS = {"windows": "Windows", "wsl": "WSL"}


def platform_assumptions(hardware: Hardware) -> Iterator[str]:
    if not hardware.is_cuda:
        return
    name, system = hardware.name, hardware.operating_system
    if not hardware.checked:
        yield f"Predictions for {name} have not been compared with a real card."
    if hardware.desktop_bytes:
        yield (
            f"{format_size(hardware.desktop_bytes)} of the card is left to a desktop. "
            f'If it drives no screen, name it "{name} headless".'
        )
    if not hardware.present and (build := build_for(hardware.capability)):
        yield f"The {name} needs {build}."
    if not hardware.present and system != "linux":
        yield f'The plan is for {_SYSTEMS[system]}. Otherwise name the card "{name} on Linux".'
    if hardware.capability >= (8, 0) and not has_flash_attention(hardware):
        yield "This build of torch has no flash attention, as none for Windows has."
    if hardware.pinnable_bytes is not None:
        yield f"Only {format_size(hardware.pinnable_bytes)} can be pinned. More is offloaded slowly."
    if _torch.allocator_settings().get("backend", "native") != "native":
        yield "The allocator is not torch's native one, so reserved bytes are a guess, with a wider margin."


def weight_findings(hardware: Hardware, workload: Workload) -> Iterator[Finding]:
    """Half-precision weights that will not train, or only slowly."""
    groups = workload.optimizer.param_groups
    if any(_loses_epsilon(group) for group in groups):
        keep = "float32 or bfloat16" if hardware.supports_bf16 else "float32"
        yield Finding(
            "fp16_weights",
            "The trained weights are float16, and will turn to NaN",
            f"{type(workload.optimizer).__name__} keeps its state in the weights' type. In float16 its "
            "eps and the square of any small gradient both round to zero, so it divides by zero. "
            "A plain loop does too.",
            f"Keep the trained weights in {keep}, and compute in half precision with mixed_precision.",
        )
    if not hardware.supports_bf16 and any(p.dtype is torch.bfloat16 for p in workload.parameters()):
        yield Finding(
            "emulated_bf16",
            f"The weights are bfloat16, which the {hardware.name} only emulates",
            "Their products run no faster than in float32, and no fused attention kernel takes them.",
            "Load the model in float32, or its frozen part in float16, and use mixed_precision='fp16'.",
        )


def _loses_epsilon(group: dict) -> bool:
    epsilon = group.get("eps")
    is_lost = isinstance(epsilon, float) and epsilon < _SMALLEST_FP16
    return is_lost and any(p.requires_grad and p.dtype is torch.float16 for p in group["params"])


def fragmentation_remedy(hardware: Hardware) -> str:
    if why := why_fixed_segments(hardware):
        return f"Expandable segments would join free blocks, but are no way out here. {why} Leave more room."
    return "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True lets the allocator join free blocks."
