"""What the card, its operating system and the weights' type mean for a plan."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from leanstep import _torch
from leanstep.backends.present import build_for
from leanstep.backends.segments import why_fixed_segments
from leanstep.core.figures import Finding
from leanstep.core.hardware import Hardware
from leanstep.runtime.optimizer_set import parts_of
from leanstep.runtime.separable import is_quantizing
from leanstep.runtime.workload import Workload
from leanstep.tracing.fakes import is_fake
from leanstep.tracing.target import has_flash_attention
from leanstep.units import format_size

_SMALLEST_FP16 = 2**-24
_BF16_STEPS = 2**9  # half the gap between neighbours is at least this share of a number
_ADAMS = (torch.optim.Adam, torch.optim.AdamW, torch.optim.NAdam, torch.optim.RAdam, torch.optim.Adamax)
_NOTABLE_SHARE, _SAMPLE_SIDE = 0.1, 64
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
    for optimizer in parts_of(workload.optimizer):
        if not is_quantizing(optimizer) and any(map(_loses_epsilon, optimizer.param_groups)):
            keep = "float32 or bfloat16" if hardware.supports_bf16 else "float32"
            yield Finding(
                "fp16_weights",
                "The trained weights are float16, and will turn to NaN",
                f"{type(optimizer).__name__} keeps its state in the weights' type. In float16 its "
                "eps and the square of any small gradient both round to zero, so it divides by zero. "
                "A plain loop does too.",
                f"Keep the trained weights in {keep}, and compute in half precision with mixed_precision.",
            )
        if lost := _lost_updates(optimizer):
            yield Finding(
                "bf16_weights",
                "The trained weights are bfloat16, which rounds small updates away",
                f"{lost} A plain loop loses them too.",
                "Keep the trained weights in float32 with mixed_precision='bf16', or round at random, "
                "as torchao's optimizers do with bf16_stochastic_round=True.",
            )
    if not hardware.supports_bf16 and any(p.dtype is torch.bfloat16 for p in workload.parameters()):
        yield Finding(
            "emulated_bf16",
            f"The weights are bfloat16, which the {hardware.name} only emulates",
            "Their products run no faster than in float32, and no fused attention kernel takes them.",
            "Load the model in float32, or its frozen part in float16, and use mixed_precision='fp16'.",
        )


def _lost_updates(optimizer: Optimizer) -> str:
    """Which of Adam's updates, each at most about the learning rate, are under half a step of bfloat16."""
    is_adam = type(optimizer) in _ADAMS or (is_quantizing(optimizer) and "Adam" in type(optimizer).__name__)
    if not is_adam or getattr(optimizer, "bf16_stochastic_round", False):
        return ""
    rates = {
        weight: max(float(group["lr"]), float(group.get("initial_lr", 0)))  # a warm-up starts lower
        for group in optimizer.param_groups
        for weight in group["params"]
        if weight.requires_grad and weight.dtype is torch.bfloat16 and type(weight) is nn.Parameter
    }
    if not (rate := max(rates.values(), default=0)):
        return ""
    text = (
        f"{type(optimizer).__name__} moves a weight by about the learning rate at most. "
        f"At {rate:g}, no weight above {_BF16_STEPS * rate:.2g} changes"
    )
    if any(map(is_fake, rates)):
        return f"{text}; at 1e-05, which is usual for fine-tuning, most of a pretrained model does not."
    share = sum(w.numel() * _stuck_share(w, rate) for w, rate in rates.items()) / sum(
        map(Tensor.numel, rates)
    )
    return f"{text}: {share:.0%} of them stay as they are." if share >= _NOTABLE_SHARE else ""


def _stuck_share(weight: Tensor, rate: float) -> float:
    sample = weight.detach()[(slice(_SAMPLE_SIDE),) * min(weight.dim(), 2)].cpu()
    return float(
        ((sample.float() - rate * sample.sign()).bfloat16() == sample)
        .logical_and(sample != 0)
        .float()
        .mean()
        .nan_to_num()
    )


def _loses_epsilon(group: dict) -> bool:
    epsilon = group.get("eps")
    is_lost = isinstance(epsilon, float) and epsilon < _SMALLEST_FP16
    return is_lost and any(p.requires_grad and p.dtype is torch.float16 for p in group["params"])


def fragmentation_remedy(hardware: Hardware) -> str:
    if why := why_fixed_segments(hardware):
        return f"Expandable segments would join free blocks, but are no way out here. {why} Leave more room."
    return "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True lets the allocator join free blocks."
