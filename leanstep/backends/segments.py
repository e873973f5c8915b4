"""Whether the allocator's expandable segments may be turned on."""

from leanstep import _torch
from leanstep.core.hardware import Hardware


def why_fixed_segments(hardware: Hardware) -> str:
    """A sentence that says why they may not; empty if they may."""
    if not hardware.is_cuda:
        return "They are used only with CUDA's allocator, on NVIDIA cards."
    wish = _torch.expandable_segments_wish()
    if hardware.operating_system == "windows":
        return "On Windows, torch has none."
    if wish is False:
        return "Your allocator settings say expandable_segments:False."
    if _torch.allocator_settings().get("backend", "native") != "native":
        return "They need torch's native allocator."
    if hardware.operating_system == "wsl" and not wish:
        # No trial can settle it: on some machines the driver fails only later, in the middle of a step.
        return (
            "Under WSL they can crash the driver. If yours takes them, set expandable_segments:True yourself."
        )
    return "They failed when tried on this device." if "virtual_memory" in hardware.lacks else ""
