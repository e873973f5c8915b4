"""Follow a script's loop through two updates: what it does, and a recording of each round."""

import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from leanstep._torch import storage_id, unobserved
from leanstep.attachment.programs import Call
from leanstep.attachment.recording import Recording
from leanstep.core import tracer, trees
from leanstep.core.errors import UsageError
from leanstep.core.frames import frame_package
from leanstep.core.trace import Phase
from leanstep.targets.script.context import ScriptContext, is_bookkeeping, operands, writes
from leanstep.targets.user_code import frames_from, is_users
from leanstep.tracing.patching import Interception, intercepted
from leanstep.tracing.phases import PhaseDetector

_UPDATES = 2
_MOST_STEPS_OF_ONE_OPTIMIZER = 24  # while waiting for another, as with five critic updates in a WGAN
_MOST_PASSES = 2048
_GRAD = Tensor.grad.__get__  # type: ignore[union-attr]
_AUTOGRAD = (torch.autograd.grad, torch.autograd.backward)
_HALF_TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_TRAINERS = {"transformers": "transformers", "lightning": "lightning", "pytorch_lightning": "lightning"}


class Stop(BaseException):
    """Ends the script. Not an Exception, so that its own handlers let it pass."""


@dataclass
class LoopProfile:
    """What the loop was seen to do."""

    updates: int = 0
    backward_passes: int = 0
    passes_per_update: list[int] = field(default_factory=list)
    optimizers: Counter[Optimizer] = field(default_factory=Counter)
    modules: dict[nn.Module, None] = field(default_factory=dict)  # called directly, with gradients
    others: dict[nn.Module, None] = field(default_factory=dict)  # all that the recorded rounds call
    precision: str | None = None
    clips: bool = False
    obstacle: str = ""  # the first thing seen that no plan can be attached to
    library: str = ""  # whose trainer runs the loop
    batch: Any = None  # replays the largest round


class ScriptObserver(PhaseDetector, TorchFunctionMode):
    def __init__(self, context: ScriptContext, on_backward: Callable[[], None]) -> None:
        super().__init__()
        self.loop_profile = LoopProfile()
        self._context, self._on_backward = context, on_backward
        self._undo = ExitStack()
        self._step_is_open = False
        self._passes = 0  # since the last update
        self._built: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepped: set[Optimizer] = set()  # in this round
        self._stepping: list[tuple[Optimizer, ExitStack]] = []
        self._recording: Recording | None = None
        self._reads_gradients = ""  # where the script does
        self._weights: dict[Tensor, int] = {}  # and where their data lay
        self._written = False
        self._clears_gradients = False

    @property
    def done(self) -> bool:
        return self.loop_profile.updates >= _UPDATES

    @contextmanager
    def watching(self) -> Iterator[None]:
        plumbing = [(Optimizer, "zero_grad"), (nn.Module, "zero_grad")]
        plumbing += [(torch.amp.GradScaler, name) for name in ("unscale_", "update")]  # type: ignore[misc]
        hooks: list[Interception] = [
            (Optimizer, "__init__", self._build),
            (torch.nn.utils, "clip_grad_norm_", self._clip),
            (torch.nn.utils.clip_grad, "clip_grad_norm_", self._clip),
            *((owner, name, self._plumbing) for owner, name in plumbing),
        ]
        with self._undo, self.following(), intercepted(hooks), self._context.recording(on=False), self:
            yield

    def finish(self) -> None:
        """Count a last update by hand, which is known only once nothing else follows."""
        if not self.done:
            try:
                self._end_manual_update()
            except Stop:
                return

    @contextmanager
    def inside(self) -> Iterator[None]:
        with super().inside(), self._context.recording():
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_foreign():
            return self._context.run(func, args, kwargs)
        if self.depth:
            return func(*args, **kwargs)
        with unobserved():
            if func == _GRAD and self._passes:
                self._reads_gradients = self._reads_gradients or _users_line()
            elif self._passes and writes(func):
                written = {_address(tensor) for tensor in operands(args[:1], {})}
                self._written = self._written or not written.isdisjoint(self._weights.values())
            uses_weights = torch.is_grad_enabled() and _mixes_weights_and_data(func, operands(args, kwargs))
        if uses_weights:  # a forward pass that calls no module
            self._begin_forward()
        run = partial(self._context.run, func, args, kwargs)
        return run() if self._recording is None else self._recording.function(Call(func, args, kwargs), run)

    def run_model(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        profile = self.loop_profile
        trains = torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())
        if trains:
            self._begin_forward()
            profile.modules[module] = None
            for kind in ("cuda", "cpu"):
                if torch.is_autocast_enabled(kind):
                    profile.precision = _HALF_TYPES.get(torch.get_autocast_dtype(kind))
        evaluates = not trains and (
            self.phase == "setup" or (module in profile.modules and not module.training)
        )
        run = partial(
            self._context.call, call, module, args, kwargs, evaluates=evaluates, passes=self._passes
        )
        if evaluates and self._recording is not None and not self._step_is_open:
            self._recording.stop()
        if not evaluates:
            self._record()  # a frozen teacher's pass may come first
        return run() if self._recording is None else self._recording.call(Call(module, args, kwargs), run)

    def _record(self) -> None:
        """Begin the recording of a round, unless that is under way."""
        if self._recording is None or self._recording.has_ended:
            self._keep_recording()
            self._recording = Recording(self._context.clone)

    def _keep_recording(self) -> None:
        recording, profile, self._recording = self._recording, self.loop_profile, None
        if recording is not None and recording.has_backward:
            with unobserved():
                batch = recording.batch(gradients=not self._clears_gradients)
                if profile.batch is None or _largest(batch) >= _largest(profile.batch):
                    profile.batch = batch
            profile.others |= dict.fromkeys(recording.modules())

    def _begin_forward(self) -> None:
        if self.done:
            raise Stop
        if self.phase == "forward":
            return
        self._end_manual_update()
        if not self._step_is_open:
            self._step_is_open = True
            self._clears_gradients = all(weight.grad is None for weight in self._weights)
            tracer.note("step")
            self._record()
        self.enter("forward")

    def enter(self, phase: Phase) -> None:
        super().enter(phase)
        tracer.note("phase", phase)

    def _object(self, reason: str) -> None:
        self.loop_profile.obstacle = self.loop_profile.obstacle or reason

    def is_backward_pass(self, inputs: Sequence[Any] | None, create_graph: bool) -> bool:
        if self.depth or inputs is None:
            return not self.depth
        if of_weights := not create_graph and any(isinstance(tensor, nn.Parameter) for tensor in inputs):
            self._object("it takes its gradients from torch.autograd.grad, not from backward()")
        return of_weights

    def before_backward(self, outputs: Sequence[Tensor]) -> None:
        if not self._step_is_open:
            self._begin_forward()
        if not self.loop_profile.backward_passes:
            self._find_libraries()
        if self._passes < 2:
            for leaf in _leaves(outputs):
                self._weights[tracer.label(leaf, "parameters")] = _address(leaf)
        self._on_backward()

    def after_backward(self) -> None:
        self.loop_profile.backward_passes += 1
        self._passes += 1
        if self._passes > _MOST_PASSES:
            raise UsageError(
                f"The script called backward() {_MOST_PASSES} times and changed no weight. "
                "leanstep watches two updates: check that it calls optimizer.step()."
            )

    def _find_libraries(self) -> None:
        # Not our own frame, which would hold itself and so the script's tensors.
        packages = list(map(frame_package, frames_from(sys._getframe(1))))
        self.loop_profile.library = next((_TRAINERS[name] for name in packages if name in _TRAINERS), "")
        if "accelerate" in packages:  # whose autocast is inside the model's forward
            precision = sys.modules["accelerate"].state.AcceleratorState().mixed_precision
            self.loop_profile.precision = precision if precision in _HALF_TYPES.values() else None

    def _build(self, real: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        real(optimizer, *args, **kwargs)
        self._built.add(optimizer)

    def _plumbing(self, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.inside():
            return real(*args, **kwargs)

    def _clip(self, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.depth:
            return real(*args, **kwargs)
        with self.inside():
            self.enter("optimizer")
            self.loop_profile.clips = True
            return real(*args, **kwargs)

    def before_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        if not self.depth:
            if isinstance(optimizer, torch.optim.LBFGS):
                self._object("LBFGS changes the weights between the calls of its closure")
            if has_closure:  # which runs the passes first
                return
            self.enter("optimizer")
        scope = ExitStack()
        scope.enter_context(self.inside())
        self._stepping.append((optimizer, scope))

    def after_update(self, optimizer: Optimizer) -> None:
        if self._stepping and self._stepping[-1][0] is optimizer:
            self._stepping.pop()[1].close()
        if self.depth:
            if self._stepping and self._stepping[0][0] is not optimizer:  # one optimizer wraps another
                self._built.discard(optimizer)
            return
        steps = self.loop_profile.optimizers
        if not self.loop_profile.backward_passes:  # to quiet a scheduler's warning
            return
        steps[optimizer] += 1
        self._stepped.add(optimizer)
        self._context.adopt(self.loop_profile.modules, optimizer)
        self._count_passes()
        if self._stepped >= set(self._built):
            self._end_update()
        elif steps[optimizer] >= _MOST_STEPS_OF_ONE_OPTIMIZER // _UPDATES:  # the others are never used
            self._built = weakref.WeakSet(steps)
            self._end_update()

    def _end_manual_update(self) -> None:
        if self._passes and (self._written or any(_address(w) != old for w, old in self._weights.items())):
            where = self._reads_gradients and f" ({self._reads_gradients})"
            self._object(f"it updates the weights by hand{where}, with no torch.optim optimizer")
            self._context.adopt(self.loop_profile.modules, None)
            self._count_passes()
            self._end_update()

    def _count_passes(self) -> None:
        self.loop_profile.passes_per_update.append(self._passes)
        self._passes, self._written, self.phase = 0, False, "optimizer"
        self._weights = {weight: _address(weight) for weight in self._weights}

    def _end_update(self) -> None:
        self.loop_profile.updates += 1
        self._step_is_open = False
        self._stepped.clear()
        if self._recording is not None:
            self._recording.end_round()
        if self.done:
            self._keep_recording()
            if self._clears_gradients:  # as the script was about to
                for weight in self._weights:
                    weight.grad = None
            self._context.close()
            raise Stop


def _largest(batch: Any) -> int:
    return max(map(Tensor.numel, trees.tensors_in(batch)), default=0)


def _users_line() -> str:
    frame = next(filter(is_users, frames_from(sys._getframe(1))), None)
    return "" if frame is None else f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def _address(tensor: Tensor) -> int:
    with unobserved():
        return storage_id(tensor) if tensor.layout is torch.strided else id(tensor)


def _mixes_weights_and_data(function: Any, tensors: list[Tensor]) -> bool:
    """Whether a call is part of a forward pass, unlike logging a weight's norm or loading a weight."""
    if len(tensors) < 2 or writes(function) or is_bookkeeping(function) or function in _AUTOGRAD:
        return False
    has_weight = any(tensor.is_leaf and tensor.requires_grad for tensor in tensors)
    return has_weight and any(not tensor.is_leaf or not tensor.requires_grad for tensor in tensors)


def _leaves(outputs: Any) -> list[Tensor]:
    seen: set[Any] = set()
    nodes = [tensor.grad_fn for tensor in operands([outputs], {})]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    variables = [node.variable for node in seen if hasattr(node, "variable")]
    # Where there are parameters, another leaf is an input, and holding it would keep it alive.
    return [v for v in variables if isinstance(v, nn.Parameter)] or variables
