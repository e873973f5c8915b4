"""One training step. Training, measuring and predicting all run this code."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from leanstep import _torch
from leanstep.backends.backend import Backend
from leanstep.core import tracer, trees
from leanstep.core.errors import UsageError
from leanstep.core.faults import PlanViolation
from leanstep.core.frames import call_user
from leanstep.runtime.blocks import Block, Forward, Patches, Wrapper, patched, wrapped_forwards
from leanstep.runtime.eager import Eager
from leanstep.runtime.optimizer_traits import OptimizerTraits
from leanstep.runtime.ranks import Ranks
from leanstep.runtime.scaling import LossScaler
from leanstep.runtime.splitting import LossWeights, Split
from leanstep.runtime.update import Updater, UpdateSettings, default_slice_bytes
from leanstep.runtime.weak import weakly
from leanstep.runtime.workload import Workload

Scope = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class StepResult:
    loss: Tensor  # detached, and still on the device
    outputs: Any = None  # what loss_fn returned after the loss, detached and joined across micro-batches
    updated: bool = True  # False where fp16 overflowed and the update was skipped
    grad_norm: Tensor | None = None  # before clipping, if max_grad_norm is set


class Step:
    """The plain step, until strategies change its settings."""

    def __init__(self, workload: Workload, backend: Backend, traits: OptimizerTraits) -> None:
        self.workload = replace(workload, batch=None)
        self.backend, self.traits = backend, traits
        self.parameters = workload.parameters()

        self.around_step: list[Scope] = []
        self.around_micro_batch: list[Scope] = []  # forward and backward
        self.around_forward: list[Scope] = []
        self.wrappers: dict[Block, list[Wrapper]] = {}
        self.has_modes = False  # something in around_forward sees every operator
        self.eager = Eager()
        self.split: Split | None = None
        self.micro_batch_count: Callable[[Any], int] = lambda batch: 1
        self.checks_path = False
        self.traced_calls: set[Any] = set()
        self.scaler: LossScaler | None = None
        self.update = UpdateSettings(default_slice_bytes(self.parameters))
        self.updated_early: set[Tensor] = set()  # as soon as their gradient is complete
        self.weights_on_host: set[Tensor] = set()
        self.recomputed: set[nn.Module] = set()
        self.zero_fills_gradients = False
        self.expandable_segments = False
        self.fuse: Callable[[Forward], Forward] | None = None  # compiles a function, if that is allowed
        self.ranks = Ranks()
        self.make_updater: Callable[..., Updater] = Updater
        # Where a recomputed block keeps its inputs: returns a function that gives the tensor back.
        self.stash: Callable[[Tensor], Callable[[], Tensor]] | None = None

        self.updater: Updater | None = None  # of the step in progress, or the latest
        self.final_backward = False  # the backward pass of the last micro-batch is running
        self.own_backward = False  # as opposed to one that loss_fn started
        self._loss_tail: tuple[str, ...] | None = None
        self._counted = 1.0
        self._has_run = False
        self._assumptions: list[tuple[str, str, Callable[[], Any], Any]] = []
        self.backward_id = -1

    def assume(self, strategy: str, what: str, observe: Callable[[], Any]) -> None:
        """Have each step check that something is still as it was when the plan was made."""
        self._assumptions.append((strategy, what, observe, observe()))

    def wrap(self, block: Block, wrapper: Wrapper) -> None:
        self.wrappers.setdefault(block, []).append(wrapper)

    @cached_property
    def _forwards(self) -> Patches:
        return wrapped_forwards(self.wrappers)

    @cached_property
    def placement(self) -> Any:
        """Equal for two steps that want every tensor in the same place."""
        on_host = (
            frozenset(map(id, tensors)) for tensors in (self.weights_on_host, self.update.state_on_host)
        )
        kept = {id(parameter): count for parameter, count in self.update.state_kept.items()}
        return *on_host, kept, self.update.fused, self.expandable_segments, type(self.ranks)

    def run(self, batch: Any) -> StepResult:
        tracer.note("step")
        for strategy, what, observe, planned in self._assumptions if not tracer.simulated() else ():
            if observe() != planned:
                raise PlanViolation(strategy, f"{what} have changed")
        self._clear_gradients()
        self.updater = updater = self.make_updater(
            self.workload.optimizer, self.backend, self.update, self.traits
        )
        try:
            with torch.enable_grad(), _entered(self.around_step), self._hooked():
                loss, outputs = self._accumulate(self.backend.place(batch), train=True)
            tracer.note("phase", "optimizer")
            loss = self.ranks.reduce(self.parameters, loss)
            return StepResult(loss, outputs, *self._update(updater))
        finally:
            updater.release()
            self._clear_gradients()

    def evaluate(self, batch: Any) -> StepResult:
        tracer.note("step")
        with torch.no_grad(), self._hooked():
            loss, outputs = self._accumulate(self.backend.place(batch), train=False)
        self.backend.join()
        return StepResult(loss, outputs, updated=False)

    @contextmanager
    def _hooked(self) -> Iterator[None]:
        watches = self.split is not None and (self.checks_path or self.split.needs_watching)
        intercepts = self.wrappers or self.has_modes or watches
        with self.eager.forced() if intercepts else nullcontext(), patched(self._forwards):
            yield

    def forward(self, batch: Any, watcher: AbstractContextManager[Any] | None = None) -> tuple[Tensor, Any]:
        tracer.note("phase", "forward")
        with _entered(self.around_forward), watcher or nullcontext():
            loss, outputs = split_result(call_user(self.workload.loss_fn, self.workload.model, batch))
            return loss, trees.map_tensors(Tensor.detach, outputs)

    def _accumulate(self, batch: Any, *, train: bool) -> tuple[Tensor, Any]:
        count = self.micro_batch_count(batch)
        if self.split is None or (count == 1 and self.ranks.count == 1):
            with self.ranks.micro_batch(last=True), _entered(self.around_micro_batch):
                loss, outputs = self.forward(batch)
                if train:
                    self._backward(loss, 1 / self.ranks.count, last=True)
            return loss.detach() / self.ranks.count if self.ranks.count > 1 else loss.detach(), outputs
        split, parts = self.split, self.split.parts(batch, count)
        weights = LossWeights(split, len(parts) if split.splitter else split.rows(batch))
        schedule = self._schedule(len(parts))
        for index, repeats in schedule:
            last = index == schedule[-1][0]
            tracer.note("repeat", repeats)
            with self.ranks.micro_batch(last=last), _entered(self.around_micro_batch):
                micro_batch, watcher = (
                    split.micro_batch(batch, parts[index]),
                    weights.watcher(notes_path=self.checks_path and not index),
                )
                loss, outputs = self.forward(micro_batch, watcher)
                weights.add(loss, outputs, split.rows(micro_batch), watcher, repeats)
                if watcher is not None and watcher.path is not None:
                    self._check_path(watcher.path)
                if last:
                    self._check(weights, train)
                    self._counted = self.ranks.total(weights.total())
                if train:
                    self._backward_micro_batch(loss, weights, last=last)
            del micro_batch, loss, outputs
        tracer.note("repeat", 1)
        return weights.loss(self._counted), weights.outputs()

    def _schedule(self, micro_batches: int) -> list[tuple[int, int]]:
        """Which micro-batches to run, and how many each stands for. A simulation skips the repeats."""
        if not tracer.simulated() or micro_batches < 3:
            return [(index, 1) for index in range(micro_batches)]
        if self.updated_early or self.ranks.count > 1:
            return [(0, 1), (1, micro_batches - 2), (micro_batches - 1, 1)]
        return [(0, 1), (1, micro_batches - 1)]

    def _check_path(self, path: set[Any]) -> None:
        """The first batch is the one that was traced. Later ones must not reach code that it did not."""
        if self._has_run and not path <= self.traced_calls:
            raise PlanViolation("gradient_accumulation", "the step runs code that has not been traced")
        if not tracer.simulated():
            self.traced_calls |= path
            self._has_run = True

    def _check(self, weights: LossWeights, train: bool) -> None:
        weights.check_weights()
        if train and weights.tail is not None:
            if self._loss_tail not in (None, weights.tail):
                raise PlanViolation(
                    "gradient_accumulation", "the loss has other terms than when it was traced"
                )
            self._loss_tail = weights.tail

    def _backward_micro_batch(self, loss: Tensor, weights: LossWeights, *, last: bool) -> None:
        weight, correction = weights.weigh(self._counted if last else None)
        if correction != 1:
            if self.weights_on_host:
                self.backend.join()
            _torch.scale_all(self._gradients(), correction)
        if last and not self._counted:
            weight = 1 / self.ranks.count  # nothing to count anywhere: do as the plain loop does
        self._backward(loss, weight, last=last)

    def _backward(self, loss: Tensor, weight: float, *, last: bool) -> None:
        if weight and not loss.requires_grad:
            raise UsageError(
                "The loss does not depend on any trainable parameter. Check that loss_fn does not detach "
                "it or run under no_grad, and that some parameter has requires_grad=True."
            )
        tracer.note("phase", "backward")
        self.own_backward, self.final_backward = True, last
        if last and self.updated_early and loss.requires_grad:
            loss.register_hook(weakly(Step._note_backward, self))
        try:
            self.ranks.backward(loss, weight * (self.scaler.scale if self.scaler else 1), last=last)
        finally:
            self.own_backward = self.final_backward = False

    def _note_backward(self, _: Tensor) -> None:
        self.backward_id = _torch.backward_id()

    def _update(self, updater: Updater) -> tuple[bool, Tensor | None]:
        workload, norm = self.workload, None
        if self.weights_on_host:
            updater.release()  # gradients on the host must have arrived
        finite = self.scaler is None or self.ranks.all_true(self.scaler.unscale(self._gradients()))
        if finite:
            if workload.on_gradients is not None:
                workload.on_gradients(workload.model)
            if workload.max_grad_norm is not None:
                norm = self.ranks.clip(self.parameters, workload.max_grad_norm)
            updater.finish()
        if self.scaler is not None:
            self.scaler.advance(finite)
        return finite, norm

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def _clear_gradients(self) -> None:
        if self.zero_fills_gradients:
            _torch.scale_all(self._gradients(), 0)
            return
        for parameter in self.parameters:
            parameter.grad = None


def split_result(result: Any) -> tuple[Tensor, Any]:
    loss, outputs = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
    if not isinstance(loss, Tensor):
        hint = (
            "Return its `.loss`." if hasattr(loss, "loss") else "Return the loss tensor, without `.item()`."
        )
        raise UsageError(
            f"loss_fn must return a scalar tensor or (loss, outputs), not {type(loss).__name__}. {hint}"
        )
    if loss.numel() != 1:
        raise UsageError(
            f"loss_fn returned a tensor of shape {tuple(loss.shape)}, not a scalar. "
            "Reduce it with .mean() or .sum()."
        )
    return loss.reshape(()) if loss.dim() else loss, outputs


@contextmanager
def _entered(scopes: list[Scope]) -> Iterator[None]:
    with ExitStack() as stack:
        for scope in scopes:
            stack.enter_context(scope())
        yield
