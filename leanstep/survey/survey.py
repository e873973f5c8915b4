"""What strategies know about a workload. Each fact is found when it is first asked for."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, TypeVar

from leanstep.engine import internals
from leanstep.engine.blocks import Block
from leanstep.engine.cutting import Cut
from leanstep.engine.optimizers import OptimizerTraits
from leanstep.engine.rewind import Effects
from leanstep.hardware import Hardware
from leanstep.snapshot import Attributes
from leanstep.survey.cuts import Uncut, find_cut
from leanstep.survey.observation import Observation, observe
from leanstep.survey.partition import Partitioner
from leanstep.survey.world import World
from leanstep.workload import Workload

T = TypeVar("T")


class Survey:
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
        self.compiles = compiles or any(map(internals.compiled_by_user, workload.model.modules()))
        self.barred_blocks: dict[str, str] = {}  # failed verification, and how
        self._facts: dict[Any, Any] = {}
        self.block = cache(partial(Block.find, workload.model))
        self.effects = cache(self._effects)

    @cached_property
    def seen(self) -> Observation:
        try:
            with self.world(self.workload.batch) as run:
                return observe(run)
        except Exception as error:
            if not internals.refuses_saved_tensor_hooks(error):
                raise
        with self.world(self.workload.batch) as run:
            return observe(run, sees_saves=False)

    @cached_property
    def partitioner(self) -> Partitioner:
        return Partitioner(self.workload.model, self.seen, self.barred_blocks)

    @cached_property
    def blocks(self) -> list[Block]:
        return self.partitioner.activation_blocks()

    @cached_property
    def cut(self) -> Cut | Uncut:
        return find_cut(self.workload, self.world, self.seen)

    @cached_property
    def step_effects(self) -> Effects:
        """What must be saved to take a whole step back."""
        modules, others = self.workload.surroundings()
        effects = self.seen.effects(modules)
        generators = (*effects.generators, *Attributes([], others).generators)
        changed = effects.attributes | frozenset(self.seen.accumulating)
        return replace(
            effects,
            attributes=changed,
            inputs=self.seen.changes_batch,
            generators=generators,
            tensors=tuple(self.seen.changed_tensors),
        )

    def _effects(self, block: Block) -> Effects:
        return self.seen.effects(block.named_modules(), self.partitioner.calls_of(block))

    def reduces_to_scalar(self, block: Block) -> bool:
        calls = self.partitioner.calls_of(block)
        return any(call.start <= time < call.end for call in calls for time in self.seen.scalar_reductions)

    def fact(self, find: Callable[["Survey"], T]) -> T:
        """A strategy's own finding, made once."""
        if find not in self._facts:
            self._facts[find] = find(self)
        return self._facts[find]
