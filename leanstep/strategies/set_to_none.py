"""Free gradients after each update. It is torch's default, so it is shown and never counted."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

from leanstep.analysis.analysis import Analysis
from leanstep.core.resources import Resource
from leanstep.runtime.hooks import Hooks
from leanstep.strategies.base import Strategy
from leanstep.tracing.estimate import Estimate


@dataclass(frozen=True)
class SetToNone(Strategy):
    """torch's `zero_grad(set_to_none=True)`. It costs nothing."""

    name = "set_to_none"
    role = "fixed"
    touches_gradients = False

    enabled: bool = True

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        return [[cls()]]

    @classmethod
    def opposite(cls) -> Self:
        return cls(enabled=False)

    def needs(self) -> Collection[Resource]:
        return () if self.enabled else {Resource.GRADIENT_STORAGE}

    def apply(self, hooks: Hooks, analysis: Analysis) -> None:
        hooks.update.set_to_none = self.enabled

    def estimate(self, estimate: Estimate, analysis: Analysis) -> None:
        estimate.update.set_to_none = self.enabled

    def describe(self, analysis: Analysis) -> str:
        return "Already torch's default. Shown against zero-filled gradients, and not counted."
