"""Find the plain model and optimizers in what a loop holds."""

import gc
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from leanstep.core.errors import UsageError
from leanstep.core.frames import package_of
from leanstep.runtime.optimizer_set import joined


def one_model(model: Any) -> Any:
    """One module for a list of them. Raises UsageError for one that is spread over devices."""
    if isinstance(model, list | tuple) and model and all(isinstance(part, nn.Module) for part in model):
        model = model[0] if len(model) == 1 else nn.ModuleList(model)
    for module in model.modules() if isinstance(model, nn.Module) else ():
        name = type(module).__name__
        is_copied = isinstance(module, nn.DataParallel) and len(module.device_ids) > 1
        is_shared = isinstance(module, nn.parallel.DistributedDataParallel)
        if is_copied or is_shared or name.startswith(("FSDP", "FullySharded")):
            raise UsageError(
                f"The model runs under {name}, and leanstep follows a loop on one device only. "
                "For several, use LeanTrainer."
            )
    return model


def one_optimizer(optimizer: Any) -> Any:
    """One optimizer for a list of them, each without the wrapper of accelerate or Lightning."""
    several = isinstance(optimizer, list | tuple)
    return joined(list(map(_plain, optimizer)) if several else _plain(optimizer))


def _plain(optimizer: Any) -> Any:
    packages = {package_of(kind.__module__) for kind in type(optimizer).__mro__}
    inner = getattr(optimizer, "optimizer", None)
    is_wrapper = not packages.isdisjoint({"accelerate", "lightning", "pytorch_lightning", "lightning_fabric"})
    return _plain(inner) if is_wrapper and isinstance(inner, Optimizer) else optimizer


def models_of(weights: set[Tensor], also: Sequence[nn.Module] = ()) -> list[nn.Module]:
    """The fewest and smallest of the process's modules that hold these weights, beside those in `also`."""
    modules = [thing for thing in gc.get_objects() if issubclass(type(thing), nn.Module) and vars(thing)]
    held = {module: weights.intersection(module.parameters()) for module in modules}
    found, left = list(also), weights.difference(*(module.parameters() for module in also))
    while left and (useful := [module for module in modules if not left.isdisjoint(held[module])]):
        found.append(max(useful, key=lambda m: (len(held[m] & left), -len(list(m.modules())))))
        left -= held[found[-1]]
    return found
