"""A step's gradients and buffers, boiled down so that two steps can be compared in little memory."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.core import trees
from leanstep.runtime.host_gradients import HostGradients
from leanstep.runtime.scaling import LossScaler
from leanstep.runtime.step import Step
from leanstep.runtime.trials import preserved
from leanstep.runtime.update import Updater

_BUCKETS = 251  # a prime, so that no axis lines up with it and sums to zero
_MINOR = 0.01  # a tensor is judged against its own norm, but no less than this share of the whole
_OWN_LEEWAY = 30
_NUDGED_PRODUCTS = 4
_CONSTANT_DRAWS = {
    "rand": 0.5,
    "rand_like": 0.5,
    "randn": 0.3,
    "randn_like": 0.3,
    "bernoulli": 1,
    "bernoulli_": 1,
}


def _fold(tensor: Tensor) -> Tensor:
    """Every element is added to one of a few buckets, so any change shows."""
    flat = (tensor.to_dense() if tensor.layout != torch.strided else tensor).detach().reshape(-1)
    flat = torch.view_as_real(flat).reshape(-1) if flat.is_complex() else flat
    whole = len(flat) - len(flat) % _BUCKETS
    wide = flat.dtype if flat.element_size() >= 4 and flat.is_floating_point() else torch.float32
    folded = flat[:whole].view(-1, _BUCKETS).sum(0, dtype=wide)
    folded[: len(flat) - whole] += flat[whole:]
    return folded


def _on_host(folded: dict[str, Tensor]) -> dict[str, Tensor]:
    """In one copy for each type, since each copy waits for the device."""
    moved: dict[Tensor, Tensor] = {}
    for group in _torch.by_kind(list(folded.values())):
        moved |= zip(group, torch.stack(group).cpu().double(), strict=True)
    return {name: moved[tensor] for name, tensor in folded.items()}


@dataclass
class Fingerprint:
    gradients: dict[str, Tensor] = field(default_factory=dict)
    buffers: dict[str, Tensor] = field(default_factory=dict)

    @property
    def is_informative(self) -> bool:
        return 0 < _norm(self.gradients) < math.inf

    def difference(self, other: "Fingerprint") -> tuple[float, str]:
        """The largest relative difference, and words for it."""
        for name in self.gradients.keys() ^ other.gradients.keys():
            return math.inf, f"{name} gets a gradient in only one of the two"
        whole = _norm(self.gradients)
        errors = {name: other.gradients[name] - mine for name, mine in self.gradients.items()}
        worst = _norm(errors) / whole
        if not math.isfinite(worst):
            return math.inf, "the gradients are not finite"
        found = [(worst, f"the gradients differ by {worst:.1e}")]
        for name, error in errors.items():
            own = float(error.norm()) / max(float(self.gradients[name].norm()), _MINOR * whole)
            found.append((own / _OWN_LEEWAY, f"the gradient of {name} differs by {own:.1e}"))
        for name, mine in self.buffers.items():
            error = (other.buffers.get(name, mine) - mine).nan_to_num()
            own = float(error.norm()) / max(float(mine.nan_to_num(0, 0, 0).norm()), 1.0)
            found.append((own, f"the buffer {name} differs by {own:.1e}"))
        return max(found)


def _norm(parts: dict[str, Tensor]) -> float:
    return math.sqrt(sum(float(part.square().sum()) for part in parts.values()))


def recording(step: Step, fingerprint: Fingerprint | None = None) -> None:
    """Make the step note its gradients where it would have updated the weights."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in step.workload.model.named_parameters()}

    class Recorder(Updater):
        def take(
            self, parameter: Tensor, gradient: Tensor | None = None, device_copy: Tensor | None = None
        ) -> None:
            gradient = parameter.grad if gradient is None else gradient
            if gradient is not None and fingerprint is not None:
                name = names.setdefault(parameter, f"parameter {len(names)}")
                folded, before = _fold(gradient), fingerprint.gradients.get(name)
                fingerprint.gradients[name] = folded if before is None else folded + before.to(folded.device)
            parameter.grad = None

        def finish(self) -> None:
            self.release()
            for parameter in step.hooks.parameters:
                self.take(parameter)

    class HandedOn(HostGradients):
        """Folding them on the host would take long."""

        def add(self, parameter: Tensor, gradient: Tensor, updater: Updater) -> None:
            updater.take(parameter, gradient)

        def scale(self, factor: float) -> None:
            for folded in fingerprint.gradients.values() if fingerprint else ():
                folded *= factor

    moved, step.hooks.host_gradients = step.hooks.host_gradients.parameters, HandedOn(step.hooks.backend)
    step.hooks.host_gradients.parameters = moved
    step.hooks.make_updater = Recorder
    step.workload = replace(step.workload, max_grad_norm=None, on_gradients=None)
    if step.hooks.scaler is not None:
        step.hooks.scaler = LossScaler(scale=256.0)


def fingerprint_of(
    step: Step, batch: Any, *, random: bool, passes: int, changed: tuple[Tensor, ...], uses_cudnn: bool = True
) -> Fingerprint:
    """Nothing is changed: no weight, no buffer and no random state."""
    fingerprint = Fingerprint()
    recording(step, fingerprint)
    with (
        torch.compiler.set_stance("force_eager"),
        preserved(replace(step.workload, batch=batch), step.hooks.backend.device, also=changed),
        _full_precision(),
        nullcontext() if uses_cudnn else _without_cudnn(),
    ):
        with nullcontext() if random else _NoDraws():
            for _ in range(passes):
                step.run(
                    trees.map_tensors(lambda t: t.detach().clone().requires_grad_(t.requires_grad), batch)
                )
        buffers = {name: _fold(buffer) for name, buffer in step.workload.model.named_buffers()}
        return Fingerprint(_on_host(fingerprint.gradients), _on_host(buffers))


@contextmanager
def _without_cudnn() -> Iterator[None]:
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


@contextmanager
def _full_precision() -> Iterator[None]:
    """TF32 rounds more coarsely than the differences that are looked for."""
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    with ExitStack() as undo:
        for switch in switches:
            undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        # The user's code may read torch's older switches, which raise unless they agree with these.
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            allowed, backends.cudnn.allow_tf32 = backends.cudnn.allow_tf32, False
            undo.callback(setattr, backends.cudnn, "allow_tf32", allowed)
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield


class _NoDraws(_torch.TorchDispatchMode):
    """Turns dropout and noise into constants, so that a whole batch and its micro-batches see the same."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _torch.op_name(op)
        if "dropout" in name and name.startswith("native"):
            named = _torch.named_arguments(op, args, kwargs)
            if name == "native_dropout":
                scale = 1 / (1 - named["p"]) if named["train"] is not False and named["p"] < 1 else 1
                return args[0] * scale, torch.ones_like(args[0], dtype=torch.bool)
        for index, argument in enumerate(_torch.argument_names(op)):
            if argument in ("dropout_p", "dropout") and index < len(args):
                args = (*args[:index], 0.0, *args[index + 1 :])
        result = op(*args, **kwargs)
        if not _torch.has_tag(op, "nondeterministic_seeded") or not isinstance(result, Tensor):
            return result
        if name in _CONSTANT_DRAWS:
            return result.fill_(_CONSTANT_DRAWS[name])
        named = _torch.named_arguments(op, args, kwargs)
        if name in ("uniform_", "normal_", "exponential_", "normal"):
            middle = (named.get("from", 0) + named.get("to", 1)) / 2 if name == "uniform_" else 0.3
            return result.fill_(middle).mul_(named.get("std", 1)).add_(named.get("mean", 0))
        if name in ("randint", "randint_like"):
            return result.fill_((named.get("low", 0) + named["high"] - 1) // 2)
        return result


class Nudged(_torch.TorchDispatchMode):
    """Changes the last bit of some results of the first 16-bit products, as another kernel would."""

    def __init__(self) -> None:
        super().__init__()
        self._left = _NUDGED_PRODUCTS

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if self._left and _torch.op_name(op) in ("mm", "addmm", "convolution") and result.element_size() == 2:
            self._left -= 1
            result.view(torch.int16)[..., ::7].bitwise_xor_(1)
        return result
