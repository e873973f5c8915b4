"""Runs real training code on tensors without data, and records what it would allocate."""

import gc
import importlib
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.core import tracer
from leanstep.core.errors import LeanstepError, TraceError, TraceTooLongError
from leanstep.core.hardware import Hardware
from leanstep.core.trees import flat_tensors
from leanstep.runtime.workload import Workload
from leanstep.tracing import fakes, higher_order, indices, quantized
from leanstep.tracing.attribution import Attribution
from leanstep.tracing.calls import Call, Signature, has_own_dispatch, signature_of, signatures
from leanstep.tracing.compiled_update import updates_fused
from leanstep.tracing.cuda.kernels import cuda_kernels
from leanstep.tracing.cuda.libraries import triton_kernels
from leanstep.tracing.cuda.redirect import cuda_redirected
from leanstep.tracing.executor import Executor
from leanstep.tracing.patching import patched_in_thread
from leanstep.tracing.pretrained import weights_not_loaded
from leanstep.tracing.privacy import in_private
from leanstep.tracing.proxies import Proxies
from leanstep.tracing.python_calls import PythonCalls
from leanstep.tracing.target import Target, target_for
from leanstep.tracing.tracker import AllocationTracker

LONGEST_STEP = 200_000  # operators in one forward pass, backward pass and update, views included
_MOST_GUESSES = 20_000  # while a model is built: a check of each weight makes far fewer
_OPERATORS_TO_BLAME_A_GUESS = 3
_COPY_IF_SPARSE = frozenset({"t", "transpose", "permute"})


class Simulation(AllocationTracker):
    simulated = True

    def __init__(self, hardware: Hardware, undo: ExitStack, *, attribute: bool, building: bool) -> None:
        target = target_for(hardware)
        super().__init__(target, Attribution(within_caller=True) if attribute else None)
        self.batch: Any = None
        self.executor = Executor(target, self.assume, building=building)
        self.proxies = Proxies(self.executor.values, undo)
        self.operators = 0
        self.protects = not building
        self._last_guess: tuple[int, str] | None = None

    def note(self, kind: str, value: Any = None) -> None:
        if kind == "step":
            gc.collect(0)  # the collector is off, so this frees every cycle since the last step
        if kind == "step" or (kind == "phase" and value == "forward"):
            self.operators, self._last_guess = 0, None
        super().note(kind, value)

    def assume(self, text: str, uncertain_bytes: int = 0) -> None:
        self._last_guess = (self.operators, text)
        super().assume(text, uncertain_bytes)

    @property
    def has_guessed(self) -> bool:
        return self._last_guess is not None

    def take_in(self, tensor: Tensor) -> None:
        with _torch.unobserved():
            self.proxies.swap(tensor, keep_values=not tensor.requires_grad)

    def guard(self, tensor: Tensor) -> None:
        with _torch.unobserved():
            self.proxies.guard(tensor)

    def _met_external(self, tensor: Tensor) -> None:
        if self.protects:
            self.proxies.guard_external(tensor)

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self.close)
            if gc.isenabled():
                gc.collect(0)
                gc.disable()
                stack.callback(gc.enable)
            if self._target.is_cuda:
                stack.enter_context(cuda_kernels(self._target))
            stack.enter_context(updates_fused(lambda: self._events))
            stack.enter_context(tracer.observed_by(self))
            stack.enter_context(_fake_mode(self._target, self.executor, self))
            try:
                yield
            except LeanstepError:
                raise
            except Exception as error:
                higher_order.check_failure(error)
                guess = self._last_guess
                if guess is not None and self.operators - guess[0] <= _OPERATORS_TO_BLAME_A_GUESS:
                    raise TraceError(
                        f"The step depends on values. {guess[1]}, and then it raised "
                        f"{type(error).__name__}: {error}"
                    ) from error
                raise


class _FakeMode(_torch.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, executor: Executor, simulation: Simulation | None) -> None:
        super().__init__()
        self._executor, self._simulation = executor, simulation

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled in here, and the wrapper that says so costs time

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        simulation = self._simulation
        if simulation is not None and simulation.is_paused:
            with _torch.no_dispatch_modes():
                return operator(*args, **kwargs)
        signature = signatures.get(id(operator))
        if signature is None and _torch.schema(operator) is None:
            higher_order.check_call(operator, args)
            raise TraceError(
                f"{operator.name()} cannot run on tensors without data. Plan on the device itself."
            )
        if types and has_own_dispatch(types):
            return NotImplemented
        signature = signature or signature_of(operator)
        if signature.is_composite and signature.name != "_fused_rms_norm":  # only in inference mode
            with self:
                return _torch.run_composite(operator, *args, **kwargs)
        if simulation is not None:
            simulation.operators += 1
            if simulation.operators > LONGEST_STEP:
                if simulation.has_guessed:
                    raise TraceError(
                        "The step runs on and on with guessed values. Plan on the device itself."
                    )
                raise TraceTooLongError(
                    f"One step runs more than {LONGEST_STEP:,} operators, which is the most that leanstep "
                    "traces. Plan a shorter sequence or fewer layers, or pass plan= to skip planning."
                )
        with _torch.no_function_modes(), _torch.no_dispatch_modes():
            if simulation is not None and (signature.reshapes_in_place or signature.outs):
                for tensor in flat_tensors([*args[:1], *kwargs.values()]):
                    simulation.guard(tensor)
            if signature.is_view:
                return self._view(signature, args, kwargs)
            device = kwargs.get("device")
            if device is not None and device.type != "cpu":
                if device.type == "meta":
                    return operator(*args, **kwargs)
                kwargs["device"] = fakes.CPU
            if "generator" in kwargs and simulation is not None and simulation.protects:
                kwargs["generator"] = (
                    None  # the default one is restored, where the user's may be out of reach
                )
            call = Call(signature, args, kwargs)
            if call.tensors and call.tensors[0].is_meta and device is None:
                return call.run()
            if simulation is None:
                if call.name == "embedding":  # nothing labels the other tables here
                    indices.check_lookup(call, self._executor.values)
                return self._executor.run(call)
            inputs = simulation.meet(call.tensors)
            # Only the model's own tables, since the size of any other may be a guess.
            if call.name in indices.LOOKUPS and inputs[0].category in ("parameters", "buffers"):
                indices.check_lookup(call, self._executor.values)
            result = self._executor.run(call)
            simulation.ran(call, inputs, result)
            return result

    def _view(self, signature: Signature, args: Any, kwargs: Any) -> Any:
        simulation = self._simulation
        if signature.name == "lift_fresh":
            if args[0].untyped_storage().resizable():  # otherwise it borrows NumPy's memory
                self._executor.values.own(args[0])
        elif simulation is not None:
            simulation.meet(args[:1] if args and type(args[0]) is Tensor else flat_tensors(*args[:1]))
        if signature.name in _COPY_IF_SPARSE and args and args[0].is_sparse:
            result = self._executor.run(Call(signature, args, kwargs))
        else:
            result = signature.operator(*args, **kwargs)
        if simulation is not None:
            simulation.viewed(signature, result)
        return result


@contextmanager
def _fake_mode(target: Target, executor: Executor, simulation: Simulation | None) -> Iterator[None]:
    # Imported now, since a first import leaves cycles that keep the importing frames' tensors alive.
    importlib.import_module("torch._dynamo")
    with ExitStack() as stack:
        stack.callback(fakes.release_touched_pages)
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_without_redrawing())
        if target.is_cuda:
            stack.enter_context(cuda_redirected(simulation))
            stack.enter_context(quantized.cuda_branches())
            stack.enter_context(triton_kernels())
        elif simulation is not None:
            stack.enter_context(PythonCalls(simulation))
        stack.enter_context(_FakeMode(executor, simulation))
        yield


def _without_redrawing() -> AbstractContextManager[None]:
    """`trunc_normal_` draws until every value is within its bounds, which a guessed value may never be."""
    real = getattr(*_torch.TRUNCATED_NORMAL)

    def draw(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return tensor if fakes.is_fake(tensor) else real(tensor, *args, **kwargs)

    return patched_in_thread(*_torch.TRUNCATED_NORMAL, draw)


@contextmanager
def without_data(hardware: Hardware) -> Iterator[None]:
    """For building models and batches: large tensors come out fake, and small ones hold values."""
    target, guesses = target_for(hardware), itertools.count()

    def assume(text: str, uncertain_bytes: int) -> None:
        if next(guesses) > _MOST_GUESSES:
            raise TraceError(
                f"Building the model or its batch runs on and on with guessed values. {text}. "
                "Plan on the device itself."
            )

    executor = Executor(target, assume, building=True)
    with weights_not_loaded(), _fake_mode(target, executor, None):
        yield


@contextmanager
def simulate(
    workload: Workload, hardware: Hardware, *, attribute: bool = False, keep_values: bool = True
) -> Iterator[Simulation]:
    """Run the user's own model and optimizer without data. Afterwards both are exactly as they were."""
    with in_private(), ExitStack() as undo:
        simulation = Simulation(hardware, undo, attribute=attribute, building=False)
        with _torch.unobserved():
            simulation.proxies.swap_workload(workload)
            simulation.proxies.let_go()
            simulation.batch = simulation.proxies.batch(workload.batch, keep_values=keep_values)
            simulation.proxies.let_go()
        simulation.adopt(workload.model, workload.optimizer, simulation.batch)
        with simulation.running():
            yield simulation


@contextmanager
def simulate_script(hardware: Hardware, *, attribute: bool = True) -> Iterator[Simulation]:
    """Record code that builds its own model, all without data. Nothing is swapped."""
    with ExitStack() as undo, weights_not_loaded():
        simulation = Simulation(hardware, undo, attribute=attribute, building=True)
        with simulation.running():
            yield simulation
