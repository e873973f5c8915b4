"""Watch one forward and backward pass: what each module saves, costs and changes."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks

from leanstep import _torch
from leanstep.analysis.dry_run import DryRun
from leanstep.core import tracer, trees
from leanstep.core.reasons import Code, Reason
from leanstep.core.trees import flat_tensors
from leanstep.runtime.blocks import Block, Forward, patched, wrapped_forwards
from leanstep.runtime.generators import RandomState, outside_torch
from leanstep.runtime.python_state import PythonState
from leanstep.runtime.quantized import saves_made_visible
from leanstep.runtime.reach import Reach
from leanstep.runtime.reducer import weighted_backward
from leanstep.runtime.snapshot import Effects
from leanstep.tracing.timing import OperatorTimer

_SEEDING = ("manual_seed", "manual_seed_all", "set_rng_state", "set_state", "fork_rng")


@dataclass
class Call:
    """One call of a module. Times count operators; storages are numbered."""

    start: int
    first_save: int
    inputs: list[int]
    end: int = 0
    output: int = -1  # if it is one tensor
    last_save: int = 0  # one past the index of its last entry in `ForwardProfile.saves`


@dataclass
class ForwardProfile:
    calls: dict[nn.Module, list[Call]] = field(default_factory=lambda: defaultdict(list))
    saves: list[tuple[int, int]] = field(default_factory=list)  # (time, storage), for backward
    sizes: dict[int, int] = field(default_factory=dict)  # of the storages that the forward pass made
    elapsed: list[float] = field(default_factory=lambda: [0.0])  # estimated seconds before each time
    attention_seconds: float = 0.0
    writes: dict[int, int] = field(default_factory=dict)  # when each storage was last changed in place
    reads: dict[Tensor, list[int]] = field(default_factory=lambda: defaultdict(list))  # of parameters
    unsafe: dict[nn.Module, Reason] = field(default_factory=dict)  # cannot be run twice, and why
    written: set[str] = field(default_factory=set)  # tensors and arrays that are changed in place
    moves_state: bool = False  # a pass leaves other objects within reach than it found
    generators: list[tuple[int, Any]] = field(default_factory=list)  # passed to an operator, and when
    buffers_changed: list[str] = field(default_factory=list)  # in place
    scalar_reductions: list[int] = field(default_factory=list)  # when a tensor was reduced to one number
    sees_saves: bool = True  # torch.func allows no hooks on saved tensors
    draws_random: bool = False
    simulated: bool = field(default_factory=tracer.simulated)
    changed_tensors: list[Tensor] = field(default_factory=list)  # weights, and tensors in closures
    changes_batch: bool = False
    draws_outside_torch: bool = False
    reseeds: bool = False  # it draws, and its code may set the seed
    gradient_order: list[Tensor] = field(default_factory=list)
    sparse_gradients: set[Tensor] = field(default_factory=set)
    read_without_gradient: set[Tensor] = field(default_factory=set)
    written_parameters: set[Tensor] = field(default_factory=set)
    hooked: set[Tensor] = field(default_factory=set)  # with a gradient hook, which the step may have added
    has_backward_hooks: bool = False  # on a weight, on a module, or on all modules
    looked_up: set[Tensor] = field(default_factory=set)  # used as an embedding table
    # The modules that multiply by a learned sparse matrix; None is loss_fn itself.
    sparse_products: set[nn.Module | None] = field(default_factory=set)
    has_own_autocast: bool = False
    has_own_checkpoints: bool = False
    has_own_backward: bool = False  # loss_fn itself accumulates gradients
    has_custom_functions: bool = False  # of autograd
    has_grouped_convolutions: bool = False
    needs_values: str = ""  # an operator whose result's size depends on data, or that gives Python a number
    rebinds: str = ""  # an attribute, a variable or a container that the pass changes
    operators: set[str] = field(default_factory=set)
    dimensions: set[int] = field(default_factory=set)
    bytes_along: Counter[int] = field(default_factory=Counter)  # that were made, by the length of each axis
    peak_bytes: int = 0  # of both passes, with each gradient freed at once

    def effects(self, calls: Iterable[Call] | None = None) -> Effects:
        """What these calls change, or the whole pass."""
        written = frozenset(self.written)
        if calls is None:
            generators = tuple(generator for _, generator in self.generators)
            return Effects(
                written, self.moves_state, self.changes_batch, generators, tuple(self.changed_tensors)
            )
        calls = list(calls)
        inputs = any(self.writes.get(storage, -1) >= call.start for call in calls for storage in call.inputs)
        drawn = (g for time, g in self.generators if any(c.start <= time < c.end for c in calls))
        return Effects(written, self.moves_state, inputs, tuple(drawn))

    def sparing(self) -> AbstractContextManager[Any]:
        """For another forward pass. With real tensors, all that it saves may be too much for the device."""
        return save_on_cpu() if self.sees_saves and not self.simulated else nullcontext()

    def calls_of(self, block: Block) -> list[Call]:
        if block.span is None:
            return self.calls.get(block.module, [])
        children: Any = block.module
        firsts, lasts = (self.calls.get(children[i], []) for i in (block.span[0], block.span[1] - 1))
        pairs = zip(firsts, lasts, strict=False)
        return [replace(a, end=b.end, output=b.output, last_save=b.last_save) for a, b in pairs]


def profile_forward(run: DryRun, *, sees_saves: bool = True) -> ForwardProfile:
    model, profile = run.workload.model, ForwardProfile(sees_saves=sees_saves)
    modules = list(model.named_modules())
    watcher = _Watcher(run, profile)
    reach = run.workload.reach()
    before = {tensor: watcher.number(tensor) for tensor in (*reach.weights, *reach.tensors)}
    random = RandomState(outside_torch(reach.generators))
    fired: Counter[Tensor] = Counter()
    hooked = _with_hooks(model)  # a hook may remove itself
    is_watched = _torch.has_backward_hooks(reach.modules, run.hooks.parameters)  # it may read any gradient

    def on_gradient(parameter: Tensor) -> None:
        fired[parameter] += 1
        profile.has_own_backward |= not watcher.finished
        if parameter.grad is not None and parameter.grad.is_sparse:
            profile.sparse_gradients.add(parameter)
        if not is_watched:
            parameter.grad = None

    hooks = [
        p.register_post_accumulate_grad_hook(on_gradient) for p in run.hooks.parameters if p.requires_grad
    ]
    wrappers = {Block(name, module): [partial(watcher.wrap, module)] for name, module in modules}
    try:
        with torch.enable_grad(), patched(wrapped_forwards(wrappers)), saves_made_visible():
            state = PythonState(reach, trial=True)
            with saved_tensors_hooks(watcher.pack, watcher.unpack) if sees_saves else nullcontext(), watcher:
                loss, _ = run.passes.forward(run.batch)
            watcher.finish()
            profile.draws_outside_torch = bool(random.advanced())
            changes = state.changes()
            weighted_backward(loss, float(loss.requires_grad))
    finally:
        for hook in hooks:
            hook.remove()
    profile.gradient_order = list(fired)
    profile.reseeds = profile.draws_random and not reach.names.isdisjoint(_SEEDING)
    profile.hooked = {p for p in run.hooks.parameters if any(_torch.gradient_hooks([p]))}
    profile.has_backward_hooks = _torch.has_backward_hooks({*reach.modules, *model.modules()}, profile.hooked)
    profile.written |= {change.name for change in changes if change.after is change.home} | reach.stored()
    profile.rebinds = next((change.name for change in changes), "")
    profile.moves_state = any(isinstance(change.after, Tensor | nn.Module) for change in changes)
    profile.read_without_gradient |= {parameter for parameter, times in fired.items() if times > 1}
    profile.changes_batch = any(watcher.number(t) in profile.writes for t in trees.tensors_in(run.batch))
    for tensor, number in before.items():
        if number in profile.writes or watcher.number(tensor) != number:
            name = reach.tensors.get(tensor, "a weight")
            profile.buffers_changed.append(name)
            profile.written.add(name)
            if tensor not in reach.held:
                profile.changed_tensors.append(tensor)
    known = {watcher.number(t) for t in (*reach.held, *run.hooks.parameters, *trees.tensors_in(run.batch))}
    for writers in (stack for number, stack in watcher.old_writes.items() if number not in {*known, -1}):
        profile.buffers_changed.append("a tensor outside the model")
        profile.unsafe |= dict.fromkeys(writers, Reason("changes a tensor outside the model"))
    if not sees_saves:
        profile.unsafe = dict.fromkeys(
            model.modules(), Reason("is part of a step that takes gradients with torch.func")
        )
    hooked |= _with_hooks(model)
    for _, module in modules:
        if module in hooked:
            profile.unsafe.setdefault(
                module, Reason("has a forward hook, which would fire twice", Code.FORWARD_HOOK)
            )
        if not profile.written_parameters.isdisjoint(_torch.own_parameters(module).values()):
            profile.unsafe.setdefault(module, Reason("changes its own weights in the forward pass"))
    return profile


def _needs_values(op: Any, name: str, inputs: list[Tensor]) -> bool:
    if name == "_local_scalar_dense":
        return inputs[0].dtype != torch.bool
    if name == "index":
        return any(tensor.dtype == torch.bool for tensor in inputs[1:])
    return _torch.has_tag(op, "dynamic_output_shape") and name != "one_hot"


def _with_hooks(model: nn.Module) -> set[nn.Module]:
    if _torch.global_forward_hooks():
        return set(model.modules())
    return {m for m in model.modules() if not all(map(_torch.is_repeatable, _torch.forward_hooks(m)))}


class _Watcher(_torch.TorchDispatchMode):
    def __init__(self, run: DryRun, profile: ForwardProfile) -> None:
        super().__init__()
        self.profile, self.backend = profile, run.hooks.backend
        self.finished, self._timer = False, OperatorTimer(self.backend.hardware)
        # The modules that change each tensor from before the step.
        self.old_writes: dict[int, set[nn.Module]] = {}
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._counter = count()
        self._parameters: dict[int, list[Tensor]] = defaultdict(list)  # an RNN's weights share one storage
        for parameter in run.hooks.parameters:
            for part in _torch.dense_parts(parameter) if _torch.is_wrapper(parameter) else [parameter]:
                self._parameters[self.number(part)].append(parameter)
        self._stack: list[nn.Module] = []
        self._arguments: list[tuple[int, str, int]] = []  # tensors inside objects: storage, name and time
        self._outer_autocast = bool(run.hooks.around_forward)
        self._packing = False

    @property
    def now(self) -> int:
        return len(self.profile.elapsed) - 1

    def number(self, tensor: Tensor) -> int:
        if tensor.layout != torch.strided or tensor.is_nested:
            return -1
        storage = _torch.untransformed(tensor).untyped_storage()
        if (number := self._numbers.get(storage)) is None:
            number = self._numbers[storage] = next(self._counter)
        return number

    def finish(self) -> None:
        self.finished = True
        writes = self.profile.writes
        self.profile.written |= {
            name for number, name, time in self._arguments if writes.get(number, -1) >= time
        }

    def wrap(self, module: nn.Module, forward: Forward) -> Forward:
        return partial(self._call, module, forward)

    def _call(self, module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        profile = self.profile
        if _torch.in_backward():
            profile.has_own_checkpoints = True
            profile.unsafe[module] = Reason("is already checkpointed by the model")
            return forward(*args, **kwargs)
        if _torch.in_transform():
            profile.unsafe[module] = Reason("runs inside a torch.func transform")
        leaves: Collection[Any] = (*args, *kwargs.values())
        if not all(type(leaf) is Tensor for leaf in leaves):
            leaves = trees.leaves(leaves).values()
        call = Call(self.now, len(profile.saves), [self.number(t) for t in leaves if isinstance(t, Tensor)])
        if objects := [o for o in leaves if not isinstance(o, Tensor) and hasattr(o, "__dict__")]:
            tensors = Reach([], objects).tensors
            self._arguments += [(self.number(t), name, call.start) for t, name in tensors.items()]
        if not self._outer_autocast and torch.is_autocast_enabled(self.backend.device.type):
            profile.has_own_autocast = True
        self._stack.append(module)
        try:
            result = forward(*args, **kwargs)
            call.output = self.number(result) if isinstance(result, Tensor) else -1
            return result
        finally:
            self._stack.pop()
            call.end, call.last_save = self.now, len(profile.saves)
            profile.calls[module].append(call)

    def pack(self, tensor: Tensor) -> Any:
        self.profile.saves.append((self.now, self.number(tensor)))
        self._packing = True
        try:
            # With real tensors, the host holds them, so that a step too large for the device can be seen.
            return tensor.device, tensor.detach() if tracer.simulated() else tensor.detach().cpu()
        finally:
            self._packing = False

    def unpack(self, packed: Any) -> Tensor:
        for module in self._stack:
            self.profile.unsafe[module] = Reason("takes a gradient inside its forward pass")
        return packed[1].to(packed[0])

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, profile = kwargs or {}, self.profile
        result = op(*args, **kwargs)
        if self._packing:
            return result
        inputs, outputs = flat_tensors(*args, *kwargs.values()), flat_tensors(result)
        name, numbers = _torch.op_name(op), [self.number(tensor) for tensor in inputs]
        profile.operators.add(name)
        profile.has_custom_functions |= _torch.in_custom_function()
        if name == "convolution":
            profile.has_grouped_convolutions |= _torch.named_arguments(op, args, kwargs)["groups"] > 1
        if _needs_values(op, name, inputs):
            profile.needs_values = name.strip("_")
        if "mm" in name and any(tensor.is_sparse and tensor.requires_grad for tensor in inputs):
            profile.sparse_products.add(self._stack[-1] if self._stack else None)
        for number in numbers:
            for parameter in self._parameters.get(number, ()):
                profile.reads[parameter].append(self.now)
                if name == "detach" or not torch.is_grad_enabled():
                    profile.read_without_gradient.add(parameter)
                if name == "embedding":
                    profile.looked_up.add(parameter)
        for tensor in flat_tensors(*_torch.written_arguments(op, args, kwargs)):
            profile.writes[self.number(tensor)] = self.now
            if self.number(tensor) not in profile.sizes:
                self.old_writes.setdefault(self.number(tensor), set()).update(self._stack)
            profile.written_parameters.update(self._parameters.get(self.number(tensor), ()))
        if isinstance(generator := kwargs.get("generator"), torch.Generator):
            profile.generators.append((self.now, generator))
        if inputs and outputs and inputs[0].dim() and not outputs[0].dim() and not op.is_view:
            profile.scalar_reductions.append(self.now)
        if _torch.has_tag(op, "nondeterministic_seeded"):
            named = _torch.named_arguments(op, args, kwargs)
            profile.draws_random |= named.get("dropout_p", named.get("dropout")) != 0
        for tensor in (*inputs, *outputs):
            profile.dimensions.update(tensor.shape if not tensor.is_nested else ())
        for tensor in outputs:
            fresh = name == "lift_fresh"  # torch.tensor(...), made where no mode sees it
            if ((number := self.number(tensor)) not in numbers or fresh) and number >= 0:
                profile.sizes[number] = tensor.untyped_storage().nbytes()
                profile.bytes_along.update(dict.fromkeys(tensor.shape[:2], profile.sizes[number]))
        profile.elapsed.append(profile.elapsed[-1] + self._timer.seconds(op, args, kwargs, result))
        if "scaled_dot_product" in name:
            profile.attention_seconds += profile.elapsed[-1] - profile.elapsed[-2]
        return result
