"""A file that defines build_model, build_batch and BATCH_SIZE."""

import inspect
import numbers
from typing import Any

import torch
from torch import nn

from leanstep.core.errors import UsageError
from leanstep.core.trees import tensors_in
from leanstep.runtime.workload import Workload, default_loss
from leanstep.targets.importing import import_file
from leanstep.targets.loaded import Loaded, loop_advice, make_optimizer
from leanstep.targets.request import Request

_SIGNATURES = {
    "build_model": (),
    "build_batch": ("batch_size",),
    "loss_fn": ("model", "batch"),
    "build_optimizer": ("model",),
}
_EXAMPLE = "`leanstep init` writes an example."


def load_workload_file(request: Request) -> Loaded:
    path = request.target.path
    names = vars(import_file(path))
    _check_functions(names, str(path))
    batch_size = request.batch_size or _batch_size(names, str(path))
    torch.manual_seed(0)
    model = names["build_model"]()
    if not isinstance(model, nn.Module):
        raise UsageError(f"build_model() in {path} returned {_a(model)}. Return a torch.nn.Module.")
    model.train()
    assumptions = []
    if "build_optimizer" in names:
        optimizer = names["build_optimizer"](model)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise UsageError(
                f"build_optimizer() in {path} returned {_a(optimizer)}. Return one torch.optim.Optimizer."
            )
    else:
        optimizer, sentence = make_optimizer(None, model)
        assumptions.append(f"{sentence} Define build_optimizer(model) for another.")
    batch = names["build_batch"](batch_size)
    if not tensors_in(batch):
        raise UsageError(
            f"build_batch() in {path} returned {_a(batch)} with no tensor in it. "
            "Return one batch, as your loader yields it."
        )
    workload = Workload(model, optimizer, names.get("loss_fn", default_loss), batch)
    return Loaded(workload, loop_advice(["loss_fn"] if "loss_fn" in names else []), assumptions)


def _check_functions(names: dict[str, Any], path: str) -> None:
    for name, arguments in _SIGNATURES.items():
        wanted = f"{name}({', '.join(arguments)})"
        if name not in names:
            if name in ("build_model", "build_batch"):
                raise UsageError(f"{path} does not define {wanted}, which a workload file needs. {_EXAMPLE}")
            continue
        try:
            inspect.signature(names[name]).bind(*arguments)
        except TypeError:
            raise UsageError(f"{name} in {path} cannot be called as {wanted}. {_EXAMPLE}") from None


def _batch_size(names: dict[str, Any], path: str) -> int:
    if "BATCH_SIZE" not in names:
        raise UsageError(f"{path} does not define BATCH_SIZE. Define it, or pass --batch-size.")
    size = names["BATCH_SIZE"]
    if not isinstance(size, numbers.Integral) or isinstance(size, bool) or int(size) < 1:
        raise UsageError(f"BATCH_SIZE in {path} is {size!r}. Make it a whole number, 1 or more.")
    return int(size)


def _a(value: object) -> str:
    return "None" if value is None else f"a {type(value).__name__}"
