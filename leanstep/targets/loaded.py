"""A target, loaded and ready to plan."""

import importlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from leanstep.core.errors import UsageError
from leanstep.core.trace import Trace
from leanstep.runtime.layers import hidden_matrices
from leanstep.runtime.optimizer_set import OptimizerSet
from leanstep.runtime.workload import LossFn, Workload


@dataclass
class Loaded:
    workload: Workload | None  # None for a loop that no plan can be attached to
    advise: Callable[[dict[str, Any]], str]  # the lines to paste, given the options
    assumptions: list[str] = field(default_factory=list)
    mixed_precision: str | None = None  # to plan for in place of "auto"
    baseline: Trace | None = None  # a script's own loop
    reason: str = ""  # why there is no workload
    barred: dict[str, str] = field(default_factory=dict)  # strategies that the advice could not use, and why
    # The last resorts of a script: its trainer's own checkpoints, by module and flag, and lower precision.
    own_checkpoints: list[tuple[nn.Module, str]] = field(default_factory=list)
    may_lower: bool = False
    evaluation_bytes: int = 0  # what a script's own evaluation adds to the memory held between steps


def loop_advice(arguments: list[str], definitions: str = "") -> Callable[[dict[str, Any]], str]:
    """Lines for a user who has `model`, `optimizer` and `loader`."""

    def advise(options: dict[str, Any]) -> str:
        named = [f"{name}={json.dumps(value)}" for name, value in options.items()]
        call = format_call("trainer = LeanTrainer", ["model", "optimizer", *arguments, *named])
        loop = "for batch in loader:\n    loss = trainer.step(batch).loss"
        imports = "import torch\n" * ("torch." in definitions) + "from leanstep import LeanTrainer"
        return "\n\n".join(filter(None, [imports, definitions, f"{call}\n{loop}"]))

    return advise


def format_call(head: str, arguments: list[str], width: int = 78) -> str:
    one_line = f"{head}({', '.join(arguments)})"
    if len(one_line) <= width:
        return one_line
    lines = [f"{head}({arguments[0]},"]
    for argument in arguments[1:]:
        if len(lines[-1]) + len(argument) + 2 > width:
            lines.append(" " * len(head))
        lines[-1] += f" {argument},"
    return "\n".join(lines)[:-1] + ")"


def define_loss(source: str) -> LossFn:
    """Run the very text that the user is shown, so that the two cannot differ."""
    namespace: dict[str, Any] = {"torch": torch}
    exec(compile(source, "<loss_fn>", "exec"), namespace)
    loss_fn: LossFn = namespace["loss_fn"]
    return loss_fn


def optional(name: str, needed_by: str = "This target") -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UsageError(f"{needed_by} needs {name} ({error}). Run `pip install {name}`.") from None


def make_optimizer(name: str | None, model: nn.Module) -> tuple[torch.optim.Optimizer, str]:
    """The optimizer of that name, and a sentence that says which."""
    classes = {key.lower(): kind for key, kind in vars(torch.optim).items() if isinstance(kind, type)}
    for unusable in ("optimizer", "lbfgs", "sparseadam"):
        classes.pop(unusable, None)
    known = sorted({*classes, "adamw8bit", "momentum"})
    if (key := re.sub(r"[\s_-]", "", (name or "adamw").lower())) not in known:
        raise UsageError(
            f"There is no optimizer {name!r}. Choose from {', '.join(known)}, "
            "or build your own in a workload file (`leanstep init`)."
        )
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise UsageError("The model has no parameter that requires a gradient, so there is nothing to train.")
    if key == "adamw8bit":
        optimizer = optional("bitsandbytes", "--optimizer adamw8bit").optim.AdamW8bit(parameters)
        return optimizer, "The optimizer is bitsandbytes' AdamW8bit, with its defaults."
    if key == "muon":
        return _muon(model, parameters)
    kind, options = (torch.optim.SGD, {"momentum": 0.9}) if key == "momentum" else (classes[key], {})
    described = kind.__name__ + (" with momentum" if options else "")
    return kind(parameters, **options), f"The optimizer is {described}, with torch's defaults."


def _muon(model: nn.Module, parameters: list[Any]) -> tuple[torch.optim.Optimizer, str]:
    """As its authors use it: on the hidden matrices, with AdamW for the rest."""
    matrices = dict.fromkeys(weight for weight in hidden_matrices(model) if weight.requires_grad)
    if not matrices:
        raise UsageError("Muon updates hidden matrices, and the model trains none. Choose another optimizer.")
    muon, rest = torch.optim.Muon(list(matrices)), [p for p in parameters if p not in matrices]
    if not rest:
        return muon, "The optimizer is Muon, with torch's defaults."
    return OptimizerSet([muon, torch.optim.AdamW(rest)]), (
        "The optimizers are Muon for the hidden matrices and AdamW for the rest, with torch's defaults. "
        "LeanTrainer takes them as a list."
    )


def parse_dtype(text: str, option: str) -> torch.dtype:
    name = text.strip().lower().removeprefix("torch.")
    short = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp64": "float64", "int": "int64"}
    dtype = getattr(torch, short.get(name, name), None)
    if not isinstance(dtype, torch.dtype):
        raise UsageError(f"{text!r} is no tensor type. Give {option} one such as float32, bfloat16 or int64.")
    return dtype
