"""Run the user's optimizer on part of its parameters, and find out whether that is safe."""

import inspect
import math
import weakref
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from leanstep import marks, trees
from leanstep.engine import internals
from leanstep.snapshot import RandomState, global_generators

State = dict[str, Any]
Group = dict[str, Any]
_CALL_SECONDS = 1e-4
_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
# Above the size at which 8-bit optimizers start to quantise, and cut into slices below it.
_PROBE_SHAPE, _PROBE_SLICE_ROWS, _PROBE_STEPS, _PROBE_TENSORS = (96, 64), 40, 6, 4


class Partial:
    """Steps a twin of the optimizer, which sees only the tensors that it is handed."""

    def __init__(self, optimizer: Optimizer, fused: bool = False) -> None:
        self._twin = internals.without_hooks(optimizer)
        self._step = internals.bare_step(optimizer)
        self._flags = {"fused": True, "foreach": False} if fused else {}

    def step(self, group: Group, states: Mapping[torch.Tensor, State]) -> None:
        self._twin.param_groups = [{**group, **self._flags, "params": list(states)}]
        self._twin.state = defaultdict(dict, states)
        marks.note("host", _CALL_SECONDS)
        try:
            self._step(self._twin)
            for tensor, state in states.items():
                state.update(self._twin.state[tensor])  # some optimizers replace the whole entry
        finally:
            self._twin.param_groups, self._twin.state = [], defaultdict(dict)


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


def optimizer_traits(optimizer: Optimizer, device: torch.device) -> OptimizerTraits:
    """Try the optimizer's class and settings on small tensors, whole and in slices."""
    name = type(optimizer).__name__
    if internals.step_is_patched(optimizer):
        return OptimizerTraits(f"{name}.step has been replaced on this object")
    random_state = RandomState(global_generators(device))
    try:
        # Groups differ in their numbers, but rarely in which terms of the update they switch on.
        kinds = {repr([bool(v) for k, v in g.items() if k != "params"]): g for g in optimizer.param_groups}
        found = [_probe(optimizer, group, device) for group in kinds.values()]
    except Exception as error:
        return OptimizerTraits(f"{name} failed on a trial slice ({type(error).__name__}: {error})")
    finally:
        random_state.restore()
    return max(
        found, key=lambda t: (bool(t.unsliceable), not t.fusable, t.shared_temporaries, t.state_copies)
    )


def _probe(optimizer: Optimizer, group: Group, device: torch.device) -> OptimizerTraits:
    name, generator = type(optimizer).__name__, torch.Generator().manual_seed(0)
    start = [torch.randn(_PROBE_SHAPE, generator=generator).to(device) for _ in range(_PROBE_TENSORS)]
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
            scale = (index + 1) * torch.linspace(0.1, 3, _PROBE_SHAPE[0]).unsqueeze(1)
            weight.grad = (torch.randn(_PROBE_SHAPE, generator=generator) * scale).to(device)
            for row, state in states[index].items():
                part = piece.detach()[row : row + _PROBE_SLICE_ROWS]
                part.grad = weight.grad[row : row + _PROBE_SLICE_ROWS].clone()
                partial.step(sliced.param_groups[0], {part: state})
        if step < _PROBE_STEPS - 1:
            internals.bare_step(whole)(whole)
    with _PeakBytes() as temporaries:
        internals.bare_step(whole)(whole)
    with torch.no_grad():
        moved = sum((w - s).norm() for w, s in zip(weights, start, strict=True))
        difference = float(sum((w - p).norm() for w, p in zip(weights, pieces, strict=True)) / moved)
    state = [v for v in whole.state.get(weights[0], {}).values() if isinstance(v, torch.Tensor)]
    reason = ""
    if not difference < 1e-4 or any(v.numel() > 1 and not per_element(v, weights[0]) for v in state):
        reason = f"{name} is not element-wise: a slice's update depends on the rest"
    elif _plain_settings(whole) != settings:
        reason = f"{name} keeps a running value outside its per-parameter state"
    shared, single = divmod(temporaries.peak // start[0].nbytes, _PROBE_TENSORS)
    fusable = not reason and _fusable(optimizer)
    copies = sum(v.nbytes for v in state if v.numel() > 1) / start[0].nbytes
    return OptimizerTraits(
        reason, fusable, difference if math.isfinite(difference) else 0.0, copies, shared, single
    )


def _like(optimizer: Optimizer, group: Group, parameters: list[torch.Tensor]) -> Optimizer:
    """A new optimizer of the same class and settings. A warm-up's zero rate would prove nothing."""
    group = {**group, "params": parameters, **({"lr": 0.01} if group.get("lr") is not None else {})}
    group.pop("param_names", None)
    accepted = inspect.signature(type(optimizer)).parameters
    try:
        return type(optimizer)([group], **{k: v for k, v in optimizer.defaults.items() if k in accepted})
    except TypeError:
        if any(isinstance(value, Optimizer) for value in vars(optimizer).values()):
            raise TypeError("it wraps another optimizer") from None
        twin = internals.without_hooks(optimizer)
        twin.param_groups, twin.state = [group], defaultdict(dict)
        return twin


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


class _PeakBytes(internals.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._alive: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        old = {id(t.untyped_storage()) for t in trees.tensors_in((args, kwargs))}
        self._alive.update(s for t in trees.tensors_in(result) if id(s := t.untyped_storage()) not in old)
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._alive))
        return result
