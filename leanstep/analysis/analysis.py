"""What strategies know about a workload. Each fact is found when it is first asked for."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, TypeVar

from leanstep import _torch
from leanstep.analysis.partition import Partitioner
from leanstep.analysis.profile import ForwardProfile, profile_forward
from leanstep.analysis.splits import Unsplittable, find_split
from leanstep.analysis.world import World
from leanstep.core.hardware import Hardware
from leanstep.runtime.attributes import Attributes
from leanstep.runtime.blocks import Block
from leanstep.runtime.optimizer_traits import OptimizerTraits
from leanstep.runtime.snapshot import Effects
from leanstep.runtime.splitting import Split
from leanstep.runtime.workload import Workload

T = TypeVar("T")


class Analysis:
    def __init__(
        self,
        workload: Workload,
        hardware: Hardware,
        world: World,
        traits: OptimizerTraits,
        *,
        can_probe: bool,
        allow_inexact_split: bool = False,
        ranks: int = 1,
        compiles: bool = False,
    ) -> None:
        self.workload, self.hardware, self.world, self.traits = workload, hardware, world, traits
        self.can_probe = can_probe  # real data will check what the trace cannot
        self.allow_inexact_split = allow_inexact_split
        self.ranks = ranks
        self.compiles = compiles or any(map(_torch.compiled_by_user, workload.model.modules()))
        self.barred_blocks: dict[str, str] = {}  # failed verification, and how
        self._facts: dict[Any, Any] = {}
        self.block = cache(partial(Block.find, workload.model))
        self.effects = cache(self._effects)

    @cached_property
    def profile(self) -> ForwardProfile:
        try:
            with self.world(self.workload.batch) as run:
                return profile_forward(run)
        except Exception as error:
            if not _torch.refuses_saved_tensor_hooks(error):
                raise
        with self.world(self.workload.batch) as run:
            return profile_forward(run, sees_saves=False)

    @cached_property
    def partitioner(self) -> Partitioner:
        return Partitioner(self.workload.model, self.profile, self.barred_blocks)

    @cached_property
    def blocks(self) -> list[Block]:
        return self.partitioner.activation_blocks()

    @cached_property
    def split(self) -> Split | Unsplittable:
        return find_split(self.workload, self.world, self.profile)

    @cached_property
    def step_effects(self) -> Effects:
        """What must be saved to take a whole step back."""
        modules, others = self.workload.reachable()
        effects = self.profile.effects(modules)
        generators = (*effects.generators, *Attributes([], others).generators)
        changed = effects.attributes | frozenset(self.profile.accumulating)
        return replace(
            effects,
            attributes=changed,
            inputs=self.profile.changes_batch,
            generators=generators,
            tensors=tuple(self.profile.changed_tensors),
        )

    def _effects(self, block: Block) -> Effects:
        return self.profile.effects(block.named_modules(), self.partitioner.calls_of(block))

    def reduces_to_scalar(self, block: Block) -> bool:
        calls = self.partitioner.calls_of(block)
        return any(call.start <= time < call.end for call in calls for time in self.profile.scalar_reductions)

    def fact(self, find: Callable[["Analysis"], T]) -> T:
        """A strategy's own finding, made once."""
        if find not in self._facts:
            self._facts[find] = find(self)
        return self._facts[find]
