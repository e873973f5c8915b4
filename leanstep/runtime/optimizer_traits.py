"""Run the user's optimizer on part of its parameters, and find out whether that is safe."""

import functools
import inspect
import math
import warnings
import weakref
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch.optim import Optimizer

from leanstep import _torch
from leanstep.core import tracer, trees
from leanstep.core.faults import tolerate
from leanstep.core.frames import package_of
from leanstep.runtime.bytecode import mentions
from leanstep.runtime.generators import RandomState, global_generators
from leanstep.runtime.optimizer_set import parts_of
from leanstep.runtime.optimizer_state import extra_state, members
from leanstep.runtime.separable import is_quantizing, is_separable, keep_overrides

State = dict[str, Any]
Group = dict[str, Any]
CALL_SECONDS = 1e-4
_ELEMENTWISE = tuple(
    getattr(torch.optim, name)
    for name in [
        "SGD",
        "Adam",
        "AdamW",
        "Adamax",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Rprop",
        "Adagrad",
        "Adadelta",
        "ASGD",
    ]
)
# What a subclass may define, and still make the same update.
_BESIDE_THE_UPDATE = {
    "__init__",
    "state_dict",
    "load_state_dict",
    "add_param_group",
    "__repr__",
    "__setstate__",
}
_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
# Above the size at which 8-bit optimizers start to quantise, and cut into slices below it.
_PROBE_ROWS, _PROBE_COLUMNS, _PROBE_SLICE_ROWS = 96, 64, 40
_PROBE_STEPS, _PROBE_TENSORS = 6, 4


class Partial:
    """Steps a clone of the optimizer, which sees only the tensors that it is handed."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._clone = _torch.without_hooks(optimizer)
        self._step = _torch.bare_step(optimizer)
        keep_overrides(self._clone, optimizer)

    def step(self, group: Group, states: Mapping[torch.Tensor, State], *, fused: bool = False) -> None:
        flags = {"fused": True, "foreach": False} if fused else {}
        self._clone.param_groups = [{**group, **flags, "params": list(states)}]
        self._clone.state = defaultdict(dict, states)
        tracer.note("host", CALL_SECONDS)
        try:
            self._step(self._clone)
            for tensor, state in states.items():
                state.update(self._clone.state[tensor])  # some optimizers replace the whole entry
        finally:
            self._clone.param_groups, self._clone.state = [], defaultdict(dict)


def lines_up(parameter: torch.Tensor, state: State) -> bool:
    """A fused kernel walks raw memory, so the weight, its gradient and its state must be laid out alike."""
    others = [t for t in (parameter.grad, *state.values()) if isinstance(t, torch.Tensor)]
    if parameter.is_contiguous():
        return all(map(torch.Tensor.is_contiguous, others))  # a sparse tensor is not
    others = [tensor for tensor in others if tensor.dim()]
    if any(tensor.is_sparse for tensor in others):
        return False
    span = 1 + sum((size - 1) * step for size, step in zip(parameter.shape, parameter.stride(), strict=True))
    return span == parameter.numel() and all(tensor.stride() == parameter.stride() for tensor in others)


def per_element(value: Any, parameter: torch.Tensor) -> bool:
    """Whether an entry of the optimizer's state holds one number for each weight."""
    return isinstance(value, torch.Tensor) and value.dim() > 0 and value.shape == parameter.shape


@dataclass(frozen=True)
class OptimizerTraits:
    unsliceable: str  # why slices would not give the same update; empty if they do
    fusable: bool = False
    difference: float = 0.0  # between the sliced and the whole update, on the probe
    state_copies: float = 2.0  # state, in multiples of the parameters
    shared_temporaries: int = 0  # temporaries as large as a parameter group
    single_temporaries: int = 2  # temporaries as large as one parameter
    opaque: bool = False  # it may keep state elsewhere than in its `state`
    separable: bool = False  # though unsliceable, it can update one parameter at a time
    has_hooks: bool = False  # which may read the gradients, before the update or after it


_known: weakref.WeakKeyDictionary[Optimizer, dict[Any, OptimizerTraits]] = weakref.WeakKeyDictionary()


def optimizer_traits(optimizer: Optimizer, device: torch.device) -> OptimizerTraits:
    """What is safe for every one of the user's optimizers."""
    return _worst([_traits_of_one(part, device) for part in parts_of(optimizer)])


def _worst(found: list[OptimizerTraits]) -> OptimizerTraits:
    worst = max(
        found, key=lambda t: (bool(t.unsliceable), not t.separable, t.shared_temporaries, t.state_copies)
    )
    return replace(
        worst,
        fusable=all(t.fusable for t in found),
        state_copies=max(t.state_copies for t in found),
        shared_temporaries=max(t.shared_temporaries for t in found),
        single_temporaries=max(t.single_temporaries for t in found),
        opaque=any(t.opaque for t in found),
        has_hooks=any(t.has_hooks for t in found),
    )


def _traits_of_one(optimizer: Optimizer, device: torch.device) -> OptimizerTraits:
    traits = _tried(optimizer, device)
    if (traits.separable or not traits.unsliceable) and (reason := obstacle(optimizer)):
        traits = replace(traits, unsliceable=reason, fusable=False, separable=False)
    traits = replace(traits, has_hooks=_torch.has_step_hooks(optimizer))
    keeps_more = len(members(optimizer)) > 1 or bool(extra_state(optimizer))
    return replace(traits, opaque=keeps_more and bool(traits.unsliceable) and not traits.separable)


def obstacle(optimizer: Optimizer) -> str:
    """Why the update may not run in parts, whatever a trial shows. It is cheap enough for every step."""
    name = type(optimizer).__name__
    is_known = _is_known(cast(type, type(optimizer))) or is_separable(optimizer)
    if not (is_known or getattr(optimizer, "elementwise", False) is True):
        return f"{name} is not known to be element-wise. If it is, set `elementwise = True` on its class"
    if _torch.step_is_patched(optimizer):
        return f"{name}.step has been replaced on this object"
    if clears_its_own_way(optimizer):
        return f"{name} has its own zero_grad, which may need the gradients that a sliced update frees"
    listed = [id(parameter) for group in optimizer.param_groups for parameter in group["params"]]
    return f"{name} lists a parameter twice" if len(set(listed)) < len(listed) else ""


def writes_unseen(optimizer: Optimizer) -> bool:
    """Whether an optimizer that is not known may change weights through `.data`, past their versions."""
    if _is_known(cast(type, type(optimizer))) or is_separable(optimizer):
        return False
    own = (kind for kind in type(optimizer).__mro__ if package_of(kind.__module__) != "torch")
    methods = (inspect.unwrap(value) for kind in own for value in vars(kind).values() if callable(value))
    return any(inspect.isfunction(method) and "data" in mentions(method.__code__).names for method in methods)


def clears_its_own_way(optimizer: Optimizer) -> bool:
    """Whether `zero_grad` may do anything else than set the gradients to None."""
    return type(optimizer).zero_grad is not Optimizer.zero_grad or "zero_grad" in vars(optimizer)


@functools.cache
def _is_known(kind: type) -> bool:
    """One of torch's element-wise optimizers, or a subclass that leaves its update alone."""
    base = next((base for base in kind.__mro__ if base in _ELEMENTWISE), None)
    own = (item for sub in kind.__mro__ if base and sub not in base.__mro__ for item in vars(sub).items())
    # torch puts its wrapper for hooks on each class that it meets.
    overrides = (
        key
        for key, value in own
        if callable(value)
        and hasattr(base, key)
        and inspect.unwrap(value) is not inspect.unwrap(getattr(base, key))
    )
    return base is not None and _BESIDE_THE_UPDATE.issuperset(overrides)


def _tried(optimizer: Optimizer, device: torch.device) -> OptimizerTraits:
    """Try the optimizer's class and settings on small tensors, whole and in slices."""
    name = type(optimizer).__name__
    if len(members(optimizer)) > 1:
        return OptimizerTraits(f"{name} wraps another optimizer")
    if _torch.step_is_patched(optimizer):
        return OptimizerTraits(f"{name}.step has been replaced on this object")
    if table := _table_of_parameters(optimizer):
        return OptimizerTraits(
            f"{name} looks parameters up in its `{table}`, where a slice would not be found"
        )
    if any(
        _torch.is_wrapper(p) and p.requires_grad for group in optimizer.param_groups for p in group["params"]
    ):
        return OptimizerTraits(f"{name} trains weights of a tensor subclass, which cannot be taken apart")
    probe = _probe_whole if is_separable(optimizer) else _probe
    # Groups differ in their numbers, but rarely in which terms of the update they switch on.
    kinds = {
        repr(
            [bool(value) for key, value in group.items() if key not in ("params", "lr", "initial_lr")]
        ): group
        for group in optimizer.param_groups
    }
    known = _known.setdefault(optimizer, {})
    random_state = RandomState(global_generators(device))
    try:
        for kind, group in kinds.items():
            if (kind, device) not in known:
                # torch would never again compile an update that it had met under the trial's mode.
                # What the optimizer warns of there is about the trial's tensors, not the user's.
                with torch.compiler.set_stance("force_eager"), warnings.catch_warnings(action="ignore"):
                    known[kind, device] = probe(optimizer, group, device)
    except Exception as error:
        tolerate(error, "A trial of the optimizer")
        return OptimizerTraits(f"{name} failed on a trial slice ({type(error).__name__}: {error})")
    finally:
        random_state.restore()
    worst = _worst([known[kind, device] for kind in kinds])
    return replace(worst, fusable=not worst.unsliceable and _fusable(optimizer))


def _table_of_parameters(optimizer: Optimizer) -> str:
    own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for holder in (vars(optimizer), *optimizer.param_groups):
        for name, table in holder.items():
            keys = table if isinstance(table, dict | set | frozenset | list | tuple) else ()
            if name not in ("state", "params") and any((k if type(k) is int else id(k)) in own for k in keys):
                return name
    return ""


def _probe(optimizer: Optimizer, group: Group, device: torch.device) -> OptimizerTraits:
    name, generator = type(optimizer).__name__, torch.Generator().manual_seed(0)
    # The probe's memory counts against the budget, and torch's own optimizers act alike at any size.
    shape = _PROBE_ROWS, 4 if type(optimizer).__module__.startswith("torch.optim") else _PROBE_COLUMNS
    start = [torch.randn(shape, generator=generator).to(device) for _ in range(_PROBE_TENSORS)]
    whole, sliced = (_like(optimizer, group, [t.clone().requires_grad_() for t in start]) for _ in range(2))
    weights, pieces = whole.param_groups[0]["params"], sliced.param_groups[0]["params"]
    states = [
        {row: _slice_state(sliced.state.get(p, {}), p, row) for row in range(0, len(p), _PROBE_SLICE_ROWS)}
        for p in pieces
    ]
    partial, settings = Partial(sliced), _plain_settings(whole)
    for step in range(_PROBE_STEPS):
        for index, (weight, piece) in enumerate(zip(weights, pieces, strict=True)):
            # Rows and tensors of unequal scale expose norms taken over either.
            scale = (index + 1) * torch.linspace(0.1, 3, _PROBE_ROWS).unsqueeze(1)
            weight.grad = (torch.randn(shape, generator=generator) * scale).to(device)
            for row, state in states[index].items():
                part = piece.detach()[row : row + _PROBE_SLICE_ROWS]
                part.grad = weight.grad[row : row + _PROBE_SLICE_ROWS].clone()
                partial.step(sliced.param_groups[0], {part: state})
        if step < _PROBE_STEPS - 1:
            _torch.bare_step(whole)(whole)
    with _Trial() as temporaries:
        _torch.bare_step(whole)(whole)
    with torch.no_grad():
        moved = sum((w - s).norm() for w, s in zip(weights, start, strict=True))
        difference = float(sum((w - p).norm() for w, p in zip(weights, pieces, strict=True)) / moved)
    kept = [v for v in whole.state.get(weights[0], {}).values() if isinstance(v, torch.Tensor)]
    reason = ""
    if (
        temporaries.reduces
        or not difference < 1e-4
        or any(v.numel() > 1 and not per_element(v, weights[0]) for v in kept)
    ):
        reason = f"{name} is not element-wise: a slice's update depends on the rest"
    elif _plain_settings(whole) != settings:
        reason = f"{name} keeps a running value outside its per-parameter state"
    shared, single = divmod(temporaries.peak // start[0].nbytes, _PROBE_TENSORS)
    copies = sum(v.nbytes for v in kept if v.numel() > 1) / start[0].nbytes
    return OptimizerTraits(
        reason, False, difference if math.isfinite(difference) else 0.0, copies, shared, single
    )


def _probe_whole(optimizer: Optimizer, group: Group, device: torch.device) -> OptimizerTraits:
    """Measure the state and the temporaries of an optimizer that is known to be separable."""
    dtype = max(group["params"], key=torch.Tensor.numel, default=torch.empty(0)).dtype
    weight, state = torch.ones(_PROBE_ROWS, _PROBE_COLUMNS, dtype=dtype, device=device), State()
    weight.grad, partial, trial = torch.ones_like(weight), Partial(optimizer), _Trial()
    partial.step(group, {weight: state})
    if not is_quantizing(optimizer):
        with trial:
            partial.step(group, {weight: state})
    parts = (part for value in trees.tensors_in(state) for part in _torch.dense_parts(value))
    # Scales add a sixty-fourth to 8-bit state. The code books do not grow with the weight.
    size = sum(p.nbytes for p in parts if p.numel() == weight.numel()) * (1 + is_quantizing(optimizer) / 64)
    return OptimizerTraits(
        f"{type(optimizer).__name__} is not element-wise: a slice's update depends on the rest",
        state_copies=size / weight.nbytes,
        single_temporaries=trial.peak // weight.nbytes,
        separable=True,
    )


def _like(optimizer: Optimizer, group: Group, parameters: list[torch.Tensor]) -> Optimizer:
    """A new optimizer of the same class and settings. A warm-up's zero rate would prove nothing."""
    group = {**group, "params": parameters, **({"lr": 0.01} if group.get("lr") is not None else {})}
    group.pop("param_names", None)
    accepted = inspect.signature(type(optimizer)).parameters
    try:
        return type(optimizer)([group], **{k: v for k, v in optimizer.defaults.items() if k in accepted})
    except TypeError:
        clone = _torch.without_hooks(optimizer)
        clone.param_groups, clone.state = [group], defaultdict(dict)
        return clone


def _slice_state(state: State, parameter: torch.Tensor, row: int) -> State:
    def part(value: Any) -> Any:
        return value[row : row + _PROBE_SLICE_ROWS] if per_element(value, parameter) else value

    return {k: part(v).clone() if isinstance(v, torch.Tensor) else v for k, v in state.items()}


def _plain_settings(optimizer: Optimizer) -> str:
    entries = [*vars(optimizer).items(), *optimizer.param_groups[0].items()]
    return repr([(k, v) for k, v in entries if isinstance(v, int | float | torch.Tensor)])


def _fusable(optimizer: Optimizer) -> bool:
    return type(optimizer) in _FUSABLE and all(
        not group.get("differentiable")
        and not isinstance(group["lr"], torch.Tensor)
        and all(p.is_floating_point() for p in group["params"])
        for group in optimizer.param_groups
    )


class _Trial(_torch.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self.reduces = False  # as a clip by norm does, even on steps where it changes nothing
        self._alive: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        reduced = result[0] if isinstance(result, list | tuple) and result else result
        if isinstance(reduced, torch.Tensor) and not op.is_view and args and "new_" not in op.__name__:
            self.reduces |= any(t.numel() > reduced.numel() for t in trees.tensors_in(args[0])[:1])
        old = {id(t.untyped_storage()) for t in trees.tensors_in((args, kwargs))}
        self._alive.update(s for t in trees.tensors_in(result) if id(s := t.untyped_storage()) not in old)
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._alive))
        return result
