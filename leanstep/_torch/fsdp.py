"""The private parts of FSDP2 that taking it off a model, and putting it back, rely on."""

from torch import nn
from torch.distributed._composable_state import _module_state_mapping


def start_fsdp(root: nn.Module) -> None:
    """Run the set-up that FSDP2 leaves until the first forward pass, which would need the other ranks."""
    root._get_fsdp_state()._lazy_init()  # type: ignore[operator]


def forget_fsdp(module: nn.Module) -> None:
    """Drop FSDP2's record of the module, without which it refuses to wrap the module again."""
    _module_state_mapping.pop(module, None)
