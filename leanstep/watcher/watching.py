"""`watch`: record any code, and find its steps and phases from what it does."""

import os
import sys
import weakref
from contextlib import ExitStack, nullcontext, suppress
from types import TracebackType
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import (
    Optimizer,
)

from leanstep import _torch
from leanstep.backends.nvml import read_card
from leanstep.backends.select import resolve_device
from leanstep.core.errors import UsageError
from leanstep.core.faults import is_out_of_memory
from leanstep.core.figures import Finding
from leanstep.core.trace import Allocation, Phase, Trace
from leanstep.core.trees import tensors_in
from leanstep.reporting.findings import find
from leanstep.reporting.platform import fragmentation_remedy
from leanstep.reporting.report import Report
from leanstep.reporting.words import phase_name
from leanstep.tracing import higher_order
from leanstep.tracing.attribution import Attribution
from leanstep.tracing.footprint import largest_tensors
from leanstep.tracing.phases import PhaseDetector
from leanstep.tracing.recorder import record
from leanstep.watcher.growth import Census, Chains, evaluation_finding, growth_finding
from leanstep.watcher.out_of_memory import explain
from leanstep.watcher.peaks import Peaks
from leanstep.watcher.report import WatchReport

OPERATORS_KEPT = 50_000  # the history is summed up and dropped after each step, or after this many
_MODEL_CATEGORIES = ("parameters", "gradients", "optimizer_state", "workspaces")


def watch(*, device: torch.device | str | None = None) -> "Watcher":
    """Account for the memory of the code in a `with` block, and look for leaks in it.

    Args:
        device: The device to watch. By default a GPU if there is one, and otherwise the CPU.
    """
    where = resolve_device(device)
    if where.type not in ("cpu", "cuda", "xpu", "mps"):
        raise UsageError(f"Cannot watch {where}: it is not the CPU or a GPU that is known. Use device='cpu'.")
    return Watcher(where)


class Watcher:
    """The context manager that `watch` returns."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._session: _Session | None = None
        self._final: WatchReport | None = None

    def __enter__(self) -> "Watcher":
        if self._session is not None:
            raise UsageError("This watcher is running already. Call leanstep.watch() for another.")
        with ExitStack() as stack:
            self._session = _Session(self._device, stack)
            self._stack, self._final = stack.pop_all(), None
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        session, self._session = self._session, None
        assert session is not None
        failure = error if error is not None and is_out_of_memory(error) else None
        # After a CUDA fault every query fails, and that must not hide the user's own error.
        with self._stack, nullcontext() if error is None else suppress(RuntimeError):
            if failure is not None and session.out_of_memory is None:  # it came from no operator
                session.ran_out(failure, "")
            self._final = session.report()
        if failure is not None and self._final is not None:
            for finding in self._final.findings:
                if finding.kind in ("out_of_memory", "growth", "evaluation_graph"):
                    failure.add_note(f"leanstep: {finding.title}. {finding.evidence} {finding.remedy}")
        if error is not None:
            higher_order.check_failure(error)

    def step(self) -> None:
        """Mark the end of a step. Only a loop without a torch optimizer needs to."""
        if self._session is None:
            raise UsageError("step() belongs inside the `with leanstep.watch() as watcher:` block.")
        self._session.marked_by_hand = True
        self._session.end_step()

    def report(self) -> WatchReport:
        """What has been seen so far, or, after the block, as it stood at the end."""
        if self._session is not None:
            return self._session.report()
        if self._final is None:
            raise UsageError("Nothing has been watched. Use `with leanstep.watch() as watcher:` first.")
        return self._final


class _OperatorMode(_torch.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, session: "_Session") -> None:
        super().__init__()
        self._session = session

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._session.before_operator(args)
        try:
            return operator(*args, **(kwargs or {}))
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                with suppress(RuntimeError):
                    self._session.ran_out(error, self._session.line())
            raise


class _Session(PhaseDetector):
    def __init__(self, device: torch.device, stack: ExitStack) -> None:
        super().__init__("forward")
        self._device = device
        self._attribution = Attribution(within_caller=False)
        self._peaks, self._chains = Peaks(device), Chains(self.line)
        self._operators = self._steps = 0
        self._pacemaker: weakref.ref[Optimizer] | None = None  # of several optimizers, the one that counts
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._assumptions: dict[str, None] = {}
        self._by_step = Census()
        # A turn runs from one call of a model to the next. Several with no backward pass are evaluation.
        self._by_turn, self._turns, self._called = Census(by_size=False), 0, set[int]()
        self._suspect: tuple[Finding, Allocation] | None = None  # with one of the tensors that piled up
        self._evaluation: Finding | None = None
        self.marked_by_hand = False
        self.out_of_memory: Finding | None = None

        self._recorder = stack.enter_context(record(device))
        stack.enter_context(_OperatorMode(self))
        stack.enter_context(self.following())
        self._recorder.note("phase", self.phase)

    def line(self) -> str:
        self._attribution.forget_graph()
        return self._attribution.origin().source

    def _live(self) -> list[Allocation]:
        return [allocation for allocation in self._recorder.live() if not allocation.on_host]

    def enter(self, phase: Phase) -> None:
        super().enter(phase)
        self._recorder.note("phase", phase)

    def before_backward(self, outputs: Any) -> None:
        self._judge_suspect()
        self._by_turn, self._turns, self._called = Census(by_size=False), 0, set()

    def after_backward(self) -> None:
        self._chains.backward_ended()
        self.enter("forward")

    def before_operator(self, args: Any) -> None:
        if not self.depth and torch.is_grad_enabled():
            self._chains.see(args[:2])
        self._operators += 1
        if self._operators > OPERATORS_KEPT:
            self._drop_history()

    def run_model(self, call: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if id(module) in self._called:
            self._next_turn(in_eval_mode=not module.training)
        self._called.add(id(module))
        inputs = [tensor for tensor in tensors_in(args) if not tensor.requires_grad]
        self._recorder.adopt(None if module in self._models else module, batch=inputs)
        self._models.add(module)
        return super().run_model(call, module, args, kwargs)

    def before_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        self._recorder.adopt(optimizer=optimizer)
        super().before_update(optimizer, has_closure)

    def after_update(self, optimizer: Optimizer) -> None:
        if self._pacemaker is None or self._pacemaker() is None:
            self._pacemaker = weakref.ref(optimizer)
        if self._pacemaker() is optimizer and not self.marked_by_hand:
            self.end_step()
        else:
            self.enter("forward")

    def end_step(self) -> None:
        self._steps += 1
        self._by_step.take(self._live(), self._steps)
        self.enter("forward")
        self._drop_history()

    def _next_turn(self, *, in_eval_mode: bool) -> None:
        self._turns += 1
        self._called.clear()
        self._chains.turn_began()
        if self._turns % (1 + self._turns // 16):  # a census reads every live tensor, so they thin out
            return
        live = self._live()
        self._by_turn.take(live, self._turns)
        if piles := self._by_turn.piles():
            witness = next(allocation for allocation in live if allocation.source == piles[0].source)
            if torch.is_grad_enabled():
                finding = evaluation_finding(
                    piles, self.line(), self._chains.carrier, in_eval_mode=in_eval_mode
                )
                self._suspect = finding, witness
            else:
                self._suspect = growth_finding(piles, "batch"), witness

    def _judge_suspect(self) -> None:
        """Keep or drop the suspect pile. One that lasts until backward may be an unrolled loop."""
        if self._suspect is not None:
            finding, witness = self._suspect
            if finding.kind == "growth" or witness not in self._live():
                self._evaluation = finding
            self._suspect = None

    def _sum_up(self) -> None:
        trace = self._recorder.trace()
        self._assumptions = dict.fromkeys(trace.assumptions)
        self._peaks.offer(trace, self._live())

    def _drop_history(self) -> None:
        if os.getpid() == self.owner[0]:
            self._sum_up()
        self._recorder.restart()
        self._recorder.note("step")
        self._recorder.note("phase", self.phase)
        self._operators = 0

    def ran_out(self, error: BaseException, line: str) -> None:
        """Explain a failed allocation, while everything that filled the memory is still alive."""
        if os.getpid() != self.owner[0]:
            return
        card, limit = None, None
        if self._device.type == "cuda" and "cpuallocator" not in str(error).lower():
            card = read_card(self._device)
            if (fraction := torch.cuda.get_per_process_memory_fraction(self._device.index)) < 1:
                limit = int(fraction * torch.cuda.get_device_properties(self._device).total_memory)
        place = f" in {phase_name(self.phase)}" + (f" at {line}" if line else "")
        self.out_of_memory = explain(
            str(error),
            place,
            self._peaks.held(self._live()),
            card,
            limit,
            fragmentation_remedy(self._peaks.hardware),
        )

    def report(self) -> WatchReport:
        self._sum_up()
        live, peak, trace = self._live(), self._peaks.footprint(), self._peaks.trace
        hardware = self._peaks.hardware
        evaluation = self._suspect[0] if self._suspect is not None else self._evaluation
        piles = self._by_step.piles()
        growth = growth_finding(piles, "step") if piles else None
        unbounded = Report(True, sys.maxsize, {}, peak, peak, device_kind=hardware.kind)
        troubles = [f for f in (self.out_of_memory, growth, evaluation, self._chains.finding()) if f]
        leaks = growth is not None or evaluation is not None  # then the peak says little about the model
        assumptions = list(self._assumptions)
        if hardware.is_gpu and not any(
            allocation.op for allocation in trace.events if type(allocation) is Allocation
        ):
            assumptions.append(
                "The block made no tensor on this GPU. watch(device=...) watches another device."
            )
        return WatchReport(
            device=hardware.name if hardware.is_gpu else "the CPU",
            steps=self._steps,
            peak=peak,
            held_by_category=self._peaks.held(live),
            largest_tensors=largest_tensors(trace),
            held_tensors=largest_tensors(Trace([a for a in live if a.category not in _MODEL_CATEGORIES])),
            card=read_card(self._device) if self._device.type == "cuda" else None,
            findings=troubles + ([] if leaks else find(unbounded, trace, None, hardware)),
            assumptions=assumptions,
        )
