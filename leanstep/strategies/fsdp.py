"""Shard weights, gradients and optimizer state with FSDP2. Each unit is gathered while it runs."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor, nn

from leanstep.analysis.analysis import Analysis
from leanstep.backends.backend import size_of
from leanstep.core.figures import Numerics
from leanstep.core.resources import Resource
from leanstep.distributed.fsdp_stand_in import StandIn
from leanstep.distributed.replicas import replicas_of
from leanstep.distributed.units import ShardedRanks, Unit
from leanstep.runtime.blocks import Block
from leanstep.runtime.hooks import Hooks, Layer
from leanstep.strategies.base import Declined, Strategy, counted, require_slices
from leanstep.units import GIB, format_size

# Of all the weights. A unit is also taken apart if it is above the size, where that can be done.
_LARGEST_SHARE, _SMALLEST_SHARE, _LARGEST_BYTES = 0.2, 1e-3, 2 * GIB


@dataclass(frozen=True)
class FSDP(Strategy):
    """ZeRO stage 3, as FSDP2 does it. Each micro-batch gathers the weights twice, and reduces once."""

    name = "fsdp"
    role = "fixed"
    claims = frozenset(
        {Resource.RANKS, Resource.REDUCTION, Resource.STATE_ROWS, Resource.WEIGHTS, Resource.GRADIENT_STORAGE}
    )
    lowers = frozenset({"weights", "optimizer_state"})
    layer = Layer.MODEL
    touches_gradients = False
    places_state = True

    units: list[str] | None = None  # None: those that are found

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        if analysis.ranks == 1:
            raise Declined("There is one rank.")
        require_slices(analysis)
        if not analysis.fact(_unit_names):
            raise Declined("No part of the model has weights that only it uses.")
        return [[cls(analysis.fact(_unit_names))]]

    def needs(self) -> Collection[Resource]:
        return {Resource.SAVED_TENSORS}

    def obstacle(self, analysis: Analysis) -> str:
        return "loss_fn runs a backward pass of its own" if analysis.profile.has_own_backward else ""

    def apply(self, hooks: Hooks, analysis: Analysis) -> None:
        require_slices(analysis)
        hooks.reducer = ShardedRanks(replicas_of(hooks), self._units(analysis), StandIn)

    def _units(self, analysis: Analysis) -> list[Unit]:
        model, units = analysis.workload.model, []
        free = dict.fromkeys(_shardable(analysis))
        for name in analysis.fact(_unit_names) if self.units is None else self.units:
            block = Block.find(model, name)
            weights = [p for p in block.module.parameters() if p in free]
            if block.span or not weights or not _stands_alone(block, analysis):
                raise Declined(f"{name} is no module with weights that only it uses.", "rejected")
            for weight in weights:
                del free[weight]
            units.append(Unit(name, block.module, _of_one_type(weights)))
        return [Unit("", None, _of_one_type(list(free))), *units]

    def describe(self, analysis: Analysis) -> str:
        root, *units = self._units(analysis)
        sizes = [sum(map(size_of, unit.weights)) for unit in units]
        held = sum(map(size_of, root.weights))
        return (
            f"Spreads {format_size(held + sum(sizes))} of weights over {analysis.ranks} ranks. Gathers "
            f"{counted(len(units), 'unit')} of up to {format_size(max(sizes, default=0))} in turn, and "
            f"{format_size(held)} for the whole pass."
        )

    def numerics(self, analysis: Analysis) -> Numerics:
        return "reordered_sums"


def _shardable(analysis: Analysis) -> list[Tensor]:
    """The rest stay whole on every rank."""
    model, profile = analysis.workload.model, analysis.profile
    recurrent = {p for m in model.modules() if isinstance(m, nn.RNNBase) for p in m.parameters()}
    whole = recurrent | profile.sparse_gradients | profile.written_parameters | profile.hooked
    return [
        parameter
        for parameter in model.parameters()
        if parameter not in whole
        and type(parameter) is nn.Parameter
        and parameter.is_floating_point()
        and parameter.dim()
        and parameter.numel()
    ]


def _of_one_type(weights: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """FSDP2 reduces a unit's gradients in one buffer."""
    sizes: Counter[object] = Counter()
    for weight in weights:
        sizes[weight.dtype] += size_of(weight) * weight.requires_grad
    return tuple(w for w in weights if not w.requires_grad or w.dtype == sizes.most_common(1)[0][0])


def _stands_alone(block: Block, analysis: Analysis) -> bool:
    """Whether FSDP2's hooks on the module come before every use of its weights."""
    calls, own = analysis.partitioner.calls_of(block), set(analysis.partitioner.own_weights(block))
    inside = block.modules()
    used = [p for p in block.module.parameters() if p in analysis.profile.reads]
    tied = any(not analysis.fact(_owners)[p] <= inside for p in block.module.parameters())
    return bool(calls) and own.issuperset(used) and not tied and not analysis.effects(block).inputs


def _owners(analysis: Analysis) -> dict[Tensor, set[nn.Module]]:
    owners: dict[Tensor, set[nn.Module]] = {}
    for module in analysis.workload.model.modules():
        for parameter in module.parameters(recurse=False):
            owners.setdefault(parameter, set()).add(module)
    return owners


def _unit_names(analysis: Analysis) -> list[str]:
    model, shardable = analysis.workload.model, set(_shardable(analysis))
    total = sum(map(size_of, shardable))
    reads = analysis.profile.reads
    # The head's backward follows its forward at once, so letting go of it in between gains nothing.
    head = max((p for p in reads if p in shardable and reads[p]), key=lambda p: max(reads[p]), default=None)
    visited: set[nn.Module] = set()

    def split(block: Block) -> Iterator[str]:
        weights = [p for p in block.module.parameters() if p in shardable]
        size = sum(map(size_of, weights))
        if block.module in visited or size <= total * _SMALLEST_SHARE:
            return
        visited.add(block.module)
        children = [Block(f"{block.path}.{n}".lstrip("."), m) for n, m in block.module.named_children()]
        is_head = any(weight is head for weight in weights)
        small = size <= min(total * _LARGEST_SHARE, _LARGEST_BYTES) or not children
        if block.path and small and not is_head and _stands_alone(block, analysis):
            yield block.path
            return
        for child in children:
            yield from split(child)

    return list(split(Block("", model)))
