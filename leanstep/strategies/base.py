"""What every strategy has."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, get_type_hints

from leanstep.analysis.analysis import Analysis
from leanstep.core.errors import UsageError
from leanstep.core.figures import Numerics
from leanstep.core.plain import from_plain
from leanstep.core.plans import Plan, Settings
from leanstep.runtime.step import Step

# How the search treats a strategy:
#   free     costs neither time nor precision, so it comes before all others
#   switch   on or off, and kept wherever it makes the step faster
#   dial     turned up as far as needed
#   pivot    changes what all the others cost, so they are tuned anew for each of its settings
#   fixed    set by the user or the allocator model, never searched
Role = Literal["free", "switch", "dial", "pivot", "fixed"]


class Declined(Exception):
    """The strategy has no setting to offer. `rejected` if it would do harm, else `unavailable`."""

    def __init__(self, reason: str, status: Literal["rejected", "unavailable"] = "unavailable") -> None:
        super().__init__(reason)
        self.reason, self.status = reason, status
        self.strategy = ""


@dataclass(frozen=True)
class Strategy:
    """A subclass's fields are its settings in a plan, so they must be JSON values."""

    name: ClassVar[str]
    role: ClassVar[Role]
    layer: ClassVar[int] = 0  # wrappers of higher layers go around those of lower ones
    touches_gradients: ClassVar[bool] = True  # so verification must run it
    places_state: ClassVar[bool] = False  # undoing it means moving tensors, so all batch shapes share it
    helps_evaluation: ClassVar[bool] = False
    penalty: ClassVar[float] = 1.0  # how much faster it must be to be preferred

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        """Families of settings, each mildest first. The first family saves the most. Or raises Declined."""
        raise NotImplementedError

    @classmethod
    def fallbacks(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        """Families for when the others fall short, in an order along which the peak falls and then rises."""
        return ()

    def conflict(self, plan: Plan, analysis: Analysis) -> str:
        """Why this cannot be used with the rest of the plan; empty if it can."""
        return ""

    def apply(self, step: Step, analysis: Analysis) -> None:
        """Change the step only. Anything else is changed by a scope that the step enters and leaves."""
        raise NotImplementedError

    def describe(self, analysis: Analysis) -> str:
        raise NotImplementedError

    def numerics(self, analysis: Analysis) -> Numerics:
        return "identical"

    def estimated_saving(self, analysis: Analysis) -> float:
        """Grows with the setting, in bytes where it can. It only guides which setting is traced next."""
        return 1.0

    def halves(self) -> Sequence[Self]:
        """Smaller settings, to find the part that failed verification. Empty if there are none."""
        return ()

    def settings(self) -> Settings:
        fields = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
        return {name: value for name, value in fields.items() if value is not None}

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        known = [f.name for f in dataclasses.fields(cls)]
        try:
            hints = get_type_hints(cls)
            for key in settings.keys() - known:
                raise TypeError(f"there is no setting {key!r}")
            return cls(**{key: from_plain(hints[key], value) for key, value in settings.items()})
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"The plan's {cls.name} is not valid: {error}. Settings: {', '.join(known) or 'none'}."
            ) from None


def require_host(analysis: Analysis) -> None:
    if not analysis.hardware.is_cuda:
        raise Declined("On the CPU, the host's memory is the device's memory.")


def require_slices(analysis: Analysis) -> None:
    if analysis.traits.unsliceable:
        raise Declined(f"{analysis.traits.unsliceable}.", "rejected")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
