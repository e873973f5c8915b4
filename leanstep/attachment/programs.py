"""What the planner runs in place of a loop that it cannot call.

A program is a loss function of its own inputs. It travels in the batch, so that one controller serves all.
"""

import copy
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leanstep.core import tracer, trees
from leanstep.core.frames import OWN_PACKAGE, package_of
from leanstep.core.resources import Resource
from leanstep.strategies.registry import STRATEGIES

Autocast = tuple[tuple[str, torch.dtype], ...]  # the kinds of device for which it is on
_NEEDS_THE_STEP = {
    Resource.BATCH: "Your loop runs the batch itself. Accumulate there, or let LeanTrainer split it.",
    Resource.UPDATE_ORDER: "Your loop may read or clip the gradients. LeanTrainer can use it.",
    Resource.GRADIENTS: "Your loop may read or clip the gradients. LeanTrainer can use it.",
    Resource.LAUNCHES: "Your loop runs the backward pass itself. LeanTrainer can use it.",
}


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]  # a module, or a function that returns the loss
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def is_loss(self) -> bool:
        return not isinstance(self.function, nn.Module)

    @property
    def name(self) -> str:
        return "the loss" if self.is_loss else f"{type(self.function).__name__} at {id(self.function):#x}"


def needing_the_step() -> dict[str, str]:
    """The strategies that only a trainer which runs the whole step can use, each with the reason."""
    return {
        name: reason
        for name, kind in STRATEGIES.items()
        for resource, reason in _NEEDS_THE_STEP.items()
        if resource in kind.claims
    }


class Program:
    """`gradients` says that the pass starts with gradients in memory, as a loop that accumulates has them."""

    def __init__(self, name: str, *, gradients: bool) -> None:
        self.name, self.gradients = name, gradients

    def __call__(self, model: nn.Module, inputs: Any) -> Tensor:
        raise NotImplementedError

    def batch(self, inputs: Any) -> dict[str, Any]:
        """Plans are cached by a batch's keys, so these tell programs apart."""
        return {"program": self, f"{self.name}{' with gradients' * self.gradients}": inputs}


def run_program(reach: Any, model: nn.Module, batch: dict[str, Any]) -> Tensor:
    """The loss function of every workload here. `reach` shows the planner what it must leave as it was."""
    program, inputs = batch.values()
    if program.gradients and torch.is_grad_enabled():
        _give_gradients(model)
    return program(model, inputs)


class OneCall(Program):
    """One call of a module or a function, with a guess at the loss unless it returns one."""

    def __init__(self, call: Call, *, gradients: bool, guesses: bool) -> None:
        super().__init__(call.name + " and its loss" * guesses, gradients=gradients)
        self.function, self.guesses, self._autocast = call.function, guesses, autocast_state()

    @classmethod
    def batch_of(cls, call: Call, *, gradients: bool, guesses: bool = False) -> dict[str, Any]:
        """`guesses` allows for what a typical loss needs, and for the update of every other weight."""
        inputs = trees.map_tensors(as_input, fresh_containers((call.args, call.kwargs)))
        return cls(call, gradients=gradients, guesses=guesses).batch(inputs)

    def __call__(self, model: nn.Module, inputs: Any) -> Tensor:
        outputs = self._outputs(inputs)
        if (
            not torch.is_grad_enabled()
        ):  # a loop that evaluates holds one batch's outputs during the next call
            outputs = self._outputs(inputs)
        loss = guessed_loss(outputs, generous=self.guesses)
        called = set(self.function.parameters()) if isinstance(self.function, nn.Module) else None
        if not loss.requires_grad or (self.guesses and called is not None):
            others = (p for p in model.parameters() if p.requires_grad and p not in (called or ()))
            loss = sum((0 * weight.sum().real for weight in others), loss)
        return holding(loss, trees.tensors_in(outputs) if self.guesses else [])

    def _outputs(self, inputs: Any) -> Any:
        args, kwargs = trees.map_tensors(as_intermediate, fresh(inputs))
        with autocast_as(self._autocast):
            return self.function(*args, **kwargs)


def guessed_loss(outputs: Any, *, generous: bool = True) -> Tensor:
    """The scalars among the outputs if there are any, else a loss that takes as much memory as most do."""
    wanted = (t for t in trees.tensors_in(outputs) if t.requires_grad or not torch.is_grad_enabled())
    tensors = [tensor for tensor in wanted if tensor.numel() and tensor.layout is torch.strided]
    tensors = [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
    if not tensors:
        return torch.zeros(())
    terms = [tensor.abs() if tensor.is_complex() else tensor for tensor in tensors]
    if scalars := [term for term in terms if not term.dim()]:
        return sum(scalars[1:], scalars[0])
    first = terms[0]
    if first.dim() > 1 and first.size(-1) > 1 and (generous or is_stand_in(first)):
        scores = first.reshape(-1, first.size(-1))
        loss = F.cross_entropy(scores, torch.arange(len(scores), device=first.device) % first.size(-1))
    else:
        loss = first.square().mean() if generous else first.mean()
    return sum((term.mean() for term in terms[1:]), loss)


def holding(loss: Tensor, tensors: Iterable[Tensor]) -> Tensor:
    """The loss, which keeps these alive through its backward pass as the loop's variables do."""
    if (held := list(tensors)) and loss.requires_grad:
        loss = loss.clone()
        if loss.grad_fn is not None:
            loss.grad_fn.metadata["held"] = held  # type: ignore[index]
    return loss


def as_input(tensor: Tensor) -> Tensor:
    """An ordinary tensor with no graph behind it. A stand-in's values are not asked for."""
    if is_stand_in(tensor):
        blank = torch.ones((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
        return blank.requires_grad_(tensor.requires_grad)
    return tensor if tensor.grad_fn is None else tensor.detach().requires_grad_()


def is_stand_in(tensor: Tensor) -> bool:
    """Whether it stands for values that a strategy has put off computing."""
    return package_of(type(tensor).__module__) == OWN_PACKAGE


def fresh_containers(arguments: Any) -> Any:
    return trees.map_leaves(lambda _, leaf: leaf, arguments)


def as_intermediate(tensor: Tensor) -> Tensor:
    """An input that has a gradient is often another model's output, which may be changed in place."""
    return tensor.clone() if tensor.requires_grad and not isinstance(tensor, nn.Parameter) else tensor


def fresh(arguments: Any) -> Any:
    """New containers and objects around the same tensors: a call may pop a key, or fill a cache."""

    def copied(_: trees.Path, leaf: Any) -> Any:
        if isinstance(leaf, Tensor) or callable(leaf) or not getattr(leaf, "__dict__", None):
            return leaf
        try:
            return copy.deepcopy(leaf, {id(tensor): tensor for tensor in trees.tensors_in(leaf)})
        except TypeError:  # it holds a lock or a file, so it is no data
            return leaf

    return trees.map_leaves(copied, arguments)


def autocast_state() -> Autocast:
    kinds = ("cpu", "cuda", "xpu", "mps")
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds if torch.is_autocast_enabled(kind))


def autocast_as(state: Autocast) -> AbstractContextManager[Any]:
    with ExitStack() as stack:
        for kind, dtype in state:
            stack.enter_context(torch.autocast(kind, dtype))
        return stack.pop_all()


def _give_gradients(model: nn.Module) -> None:
    sparse = {p for m in model.modules() if getattr(m, "sparse", False) is True for p in m.parameters()}
    weights = [p for p in model.parameters() if p.requires_grad and p.grad is None and p not in sparse]
    on_card = not all(weight.is_cpu for weight in weights)
    for weight in weights:
        if not (tracer.is_on_host(weight) or (on_card and weight.is_cpu)) and weight.layout is torch.strided:
            # Not `zeros_like`, which would count as a use of the weight.
            zeros = torch.empty_strided(
                weight.shape, weight.stride(), dtype=weight.dtype, device=weight.device
            )
            weight.grad = zeros.zero_()
            tracer.label(weight.grad, "gradients")
