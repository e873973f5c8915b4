"""Follow a script's loop through two updates: what it does, and where each part is written."""

import functools
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from leanstep._torch import storage_id, unobserved
from leanstep.core import tracer
from leanstep.core.errors import UsageError
from leanstep.core.frames import frame_package
from leanstep.core.trace import Phase
from leanstep.targets.script.context import ScriptContext, is_bookkeeping, operands, writes
from leanstep.targets.script.inputs import Inputs, take_inputs
from leanstep.targets.script.slicing import Forward, Site, find_forward, user_frames
from leanstep.targets.syntax import lines_of
from leanstep.targets.user_code import frames_from
from leanstep.tracing.patching import Interception, intercepted
from leanstep.tracing.phases import PhaseDetector

_UPDATES = 2
_MOST_STEPS_OF_ONE_OPTIMIZER = 24  # while waiting for another, as with five critic updates in a WGAN
_MOST_PASSES = 2048
_GRAD = Tensor.grad.__get__  # type: ignore[union-attr]
_AUTOGRAD = (torch.autograd.grad, torch.autograd.backward)
_HALF_TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_LOOP_LIBRARIES = {"transformers", "trl", "lightning", "pytorch_lightning", "fastai", "ignite", "keras"}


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
    sites: dict[str, list[list[Site]]] = field(default_factory=lambda: defaultdict(list))  # stacks, by role
    precision: str | None = None
    max_grad_norm: float | None = None
    obstacle: str = ""  # the first thing seen that LeanTrainer cannot do
    uses_accelerate: bool = False
    sets_rate_late: bool = False
    forward: Forward | None = None
    inputs: Inputs | None = None  # of the largest micro-batch
    shapes_vary: bool = False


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
        self._forward_sites: set[Site] = set()
        self._wants_inputs = False
        self._weights: dict[Tensor, int] = {}  # and where their data lay
        self._written = False
        self._rates: list[Any] = []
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
        self._take_inputs()
        with unobserved():
            if func == _GRAD and self.loop_profile.backward_passes:
                self._remember("gradients" if self._passes else "spent gradients")
            elif self._passes and writes(func):
                written = {_address(tensor) for tensor in operands(args[:1], {})}
                self._written = self._written or not written.isdisjoint(self._weights.values())
            uses_weights = torch.is_grad_enabled() and _mixes_weights_and_data(func, operands(args, kwargs))
        if uses_weights:  # a forward pass that calls no module
            self._note_forward_site()
            self._begin_forward()
        return self._context.run(func, args, kwargs)

    def run_model(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        profile = self.loop_profile
        with self._context.recording(on=False):
            self._take_inputs()
        trains = torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())
        self._note_forward_site()  # a frozen teacher's pass belongs in loss_fn too
        if trains:
            self._begin_forward()
            profile.modules[module] = None
            for kind in ("cuda", "cpu"):
                if torch.is_autocast_enabled(kind):
                    profile.precision = _HALF_TYPES.get(torch.get_autocast_dtype(kind))
        evaluates = not trains and (
            self.phase == "setup" or (module in profile.modules and not module.training)
        )
        return self._context.call(call, module, args, kwargs, evaluates=evaluates, passes=self._passes)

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
        self.enter("forward")
        self._rates = self._learning_rates()

    def _note_forward_site(self) -> None:
        if not self.loop_profile.backward_passes:
            self._forward_sites.update(map(Site.of, user_frames(sys._getframe())))

    def enter(self, phase: Phase) -> None:
        super().enter(phase)
        tracer.note("phase", phase)

    def _learning_rates(self) -> list[Any]:
        rates = (group.get("lr") for optimizer in self._built for group in optimizer.param_groups)
        return [rate for rate in rates if isinstance(rate, int | float)]

    def _remember(self, role: str) -> list[Site]:
        stack = [Site.of(frame) for frame in user_frames(sys._getframe())]
        if stack and stack not in self.loop_profile.sites[role]:
            self.loop_profile.sites[role].append(stack)
        return stack

    def _object(self, reason: str) -> None:
        self.loop_profile.obstacle = self.loop_profile.obstacle or reason

    def _take_inputs(self) -> None:
        loop_profile, forward = self.loop_profile, self.loop_profile.forward
        if not self._wants_inputs or forward is None:
            return
        frames = user_frames(sys._getframe())
        while frames and frames[0].f_code is not forward.site.code:
            frames.pop(0)
        if not frames or frames[0].f_lineno not in lines_of(forward.start):
            return
        self._wants_inputs = False
        with unobserved():
            try:
                inputs = take_inputs(forward, frames, self._context.clone)
            except Exception as error:  # the script must not see our failure
                return self._object(f"its batch could not be told from its other variables ({error!r})")
            before = loop_profile.inputs.shapes if loop_profile.inputs else inputs.shapes
            loop_profile.shapes_vary = loop_profile.shapes_vary or inputs.shapes != before
            if sum(shape.numel() for shape in inputs.shapes) >= sum(shape.numel() for shape in before):
                loop_profile.inputs = inputs

    def is_backward_pass(self, inputs: Sequence[Any] | None, create_graph: bool) -> bool:
        if self.depth or inputs is None:
            return not self.depth
        if of_weights := not create_graph and any(isinstance(tensor, nn.Parameter) for tensor in inputs):
            self._object("it takes its gradients from torch.autograd.grad, not from backward()")
        return of_weights

    def before_backward(self, outputs: Sequence[Tensor]) -> None:
        if not self._step_is_open:
            self._begin_forward()
        self._remember("backward")
        if not self.loop_profile.backward_passes:
            with unobserved():
                self._read_source()
        if self._passes < 2:
            for leaf in _leaves(outputs):
                self._weights[tracer.label(leaf, "parameters")] = _address(leaf)
        self._on_backward()

    def after_backward(self) -> None:
        self.loop_profile.backward_passes += 1
        self._passes += 1
        self._wants_inputs = True
        if self._passes > _MOST_PASSES:
            raise UsageError(
                f"The script called backward() {_MOST_PASSES} times and changed no weight. "
                "leanstep watches two updates: check that it calls optimizer.step()."
            )

    def _read_source(self) -> None:
        frame = sys._getframe(1)  # not our own, which would hold itself and so the script's tensors
        self.loop_profile.forward = find_forward(user_frames(frame), self._forward_sites)
        packages = list(map(frame_package, frames_from(frame)))
        self.loop_profile.uses_accelerate = "accelerate" in packages
        if self.loop_profile.uses_accelerate:
            self._follow_accelerate(sys.modules["accelerate"])
        if self.loop_profile.forward is None:
            library = next((name for name in packages if name in _LOOP_LIBRARIES), None)
            self._object(
                f"its loop is inside {library}"
                if library
                else "no one function of it runs both the model and backward()"
            )

    def _follow_accelerate(self, accelerate: Any) -> None:
        """Read accelerate's precision and follow its clipping, both of which it does with code of its own."""

        def clip(real: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
            return self._clip(functools.partial(real, accelerator), *args, **kwargs)

        self._undo.enter_context(intercepted([(accelerate.Accelerator, "clip_grad_norm_", clip)]))
        if (precision := accelerate.state.AcceleratorState().mixed_precision) in _HALF_TYPES.values():
            self.loop_profile.precision = precision

    def _build(self, real: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        real(optimizer, *args, **kwargs)
        self._built.add(optimizer)

    def _plumbing(self, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.depth and self.phase != "setup":
            self._remember("plumbing")
        with self.inside():
            return real(*args, **kwargs)

    def _clip(
        self, real: Callable[..., Any], parameters: Any, max_norm: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self.depth:
            return real(parameters, max_norm, *args, **kwargs)
        loop_profile = self.loop_profile
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        with self.inside():
            self.enter("optimizer")
            covers_all = {w for w in self._weights if isinstance(w, nn.Parameter)} <= set(parameters)
            if covers_all and float(kwargs.get("norm_type", args[0] if args else 2)) == 2:
                loop_profile.max_grad_norm = float(max_norm)
                self._remember("clip")
            else:
                self._remember("gradients")
            return real(parameters, max_norm, *args, **kwargs)

    def before_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        if not self.depth:
            self._remember("update")
            if has_closure:
                self._object(f"it passes a closure to {type(optimizer).__name__}.step()")
                return
            self.loop_profile.sets_rate_late = self._rates != self._learning_rates()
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
            where = next((f" ({stack[0]})" for stack in self.loop_profile.sites["gradients"]), "")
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
        if self.done:
            if self._clears_gradients:  # as the script was about to
                for weight in self._weights:
                    weight.grad = None
            self._context.close()
            raise Stop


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
