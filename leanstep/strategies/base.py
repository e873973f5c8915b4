"""What every strategy has."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Literal, Self, get_type_hints

from torch import Tensor

from leanstep.analysis.analysis import Analysis
from leanstep.core.errors import LeanstepError, UsageError
from leanstep.core.figures import Numerics
from leanstep.core.options import Options
from leanstep.core.plain import from_plain
from leanstep.core.plans import Settings
from leanstep.core.resources import Resource
from leanstep.runtime.hooks import Hooks, Layer
from leanstep.runtime.schedule import Schedule
from leanstep.tracing.estimate import Estimate

# How the search treats a strategy:
#   zero_cost  costs neither time nor precision, so it comes before all others
#   boolean    on or off, and kept wherever it makes the step faster
#   graded     raised as far as needed
#   outer      changes what all the others cost, so they are tuned anew for each of its settings
#   exclusive  rules out several others, so the search is run with it and without it
#   fixed      set by the user or the allocator model, never searched
Role = Literal["zero_cost", "boolean", "graded", "outer", "exclusive", "fixed"]
# What a strategy can make smaller.
Saving = Literal["activations", "logits", "pairs", "optimizer_state", "update", "weights", "fragmentation"]


class Declined(LeanstepError):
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
    layer: ClassVar[Layer] = Layer.STEP
    claims: ClassVar[frozenset[Resource]] = frozenset()  # what it takes over, at every setting
    lowers: ClassVar[frozenset[Saving]] = frozenset()
    uses_host: ClassVar[bool] = False
    touches_gradients: ClassVar[bool] = True  # so verification must run it
    places_state: ClassVar[bool] = False  # undoing it means moving tensors, so all batch shapes share it
    helps_evaluation: ClassVar[bool] = False

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        """Families of settings, each mildest first. The first family saves the most. Or raises Declined."""
        raise NotImplementedError

    @classmethod
    def fallbacks(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        """Families for when the others fall short, in an order along which the peak falls and then rises."""
        return ()

    @classmethod
    def last_resorts(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        """Like `fallbacks`, for when nothing else fits."""
        return ()

    @classmethod
    def precaution(cls, analysis: Analysis, room: int) -> Self | None:
        """The setting for a call whose loop has not been seen yet, and may need much more memory."""
        return None

    @classmethod
    def requested(cls, options: Options) -> Self | None:
        """The setting that the user's own loop would have, if any."""
        return None

    @classmethod
    def with_room(cls, analysis: Analysis) -> Self | None:
        """The setting that is sure to gain time where memory is no concern, if there is one."""
        return None

    @classmethod
    def opposite(cls) -> Self | None:
        """For what the plain loop does already: the setting that turns it off."""
        return None

    def claimed(self) -> frozenset[Resource]:
        """What this setting takes over."""
        return self.claims

    def needs(self) -> Collection[Resource]:
        """What no other strategy of the plan may claim."""
        return ()

    def obstacle(self, analysis: Analysis) -> str:
        """Why this setting cannot be used on the workload; empty if it can."""
        return ""

    def penalty(self, analysis: Analysis) -> float:
        """How much faster it must be to be preferred."""
        return 1.0

    def resident_weights(self, analysis: Analysis) -> Collection[Tensor]:
        """Those that must stay on the device, whichever strategy is applied first."""
        return ()

    def apply(self, hooks: Hooks, analysis: Analysis) -> None:
        """Change the hooks only. Anything else is changed by a scope that a step enters and leaves."""
        raise NotImplementedError

    def is_estimated(self) -> bool:
        """Whether `estimate` can stand in for `apply` in the search. If not, each setting is traced."""
        return type(self).estimate is not Strategy.estimate

    def recorded_as(self, analysis: Analysis) -> Self | None:
        """For one that changes which operators run: the setting whose recording `estimate` starts from."""
        return None

    def estimate(self, estimate: Estimate, analysis: Analysis) -> None:
        """Change a recorded step's lifetimes and times as `apply` would."""

    def share_of_batch(self, analysis: Analysis) -> float:
        """How much of the batch one pass takes."""
        return 1.0

    def schedule(self, inner: Schedule, analysis: Analysis) -> Schedule:
        """How the batch is run, given how the strategies before it would run it."""
        return inner

    def for_sample(self, sample: Any, analysis: Analysis) -> Self:
        """The setting to verify on a small sample, where it must have as much to do as on the batch."""
        return self

    def describe(self, analysis: Analysis) -> str:
        raise NotImplementedError

    def numerics(self, analysis: Analysis) -> Numerics:
        return "identical"

    def estimated_saving(self, analysis: Analysis) -> float:
        """Grows with the setting, in bytes where it can. It only guides which setting is traced next."""
        return 1.0

    def halves(self) -> Sequence[Self]:
        """Smaller settings, to find the part that failed verification. Empty if there are none."""
        middle = len(blocks := self.suspects()) // 2
        halves = (blocks[:middle], blocks[middle:]) if middle else ()
        return [self.from_settings(self.settings() | {"blocks": half}) for half in halves]

    def suspects(self) -> list[str]:
        """The blocks to leave alone from now on, if this setting fails verification."""
        return []

    def settings(self) -> Settings:
        fields = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
        return {name: value for name, value in fields.items() if value is not None}

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        known = [f.name for f in dataclasses.fields(cls)]
        try:
            hints = _hints(cls)  # type: ignore[arg-type]
            for key in settings.keys() - known:
                raise TypeError(f"there is no setting {key!r}")
            return cls(**{key: from_plain(hints[key], value) for key, value in settings.items()})
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"The plan's {cls.name} is not valid: {error}. Settings: {', '.join(known) or 'none'}."
            ) from None


@cache
def _hints(kind: type) -> dict[str, Any]:
    return get_type_hints(kind)


def require_host(analysis: Analysis) -> None:
    if not analysis.hardware.has_own_memory:
        raise Declined(f"On the {analysis.hardware.name}, the host's memory is the device's memory.")


def require_parts(analysis: Analysis) -> None:
    """Decline unless the optimizer can update some parameters without the others."""
    if not analysis.traits.separable:
        require_slices(analysis)


def require_slices(analysis: Analysis) -> None:
    """The update must be able to run on some of a parameter's rows."""
    if analysis.traits.unsliceable:
        raise Declined(f"{analysis.traits.unsliceable}.", "rejected")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


def rejected(clause: str) -> Declined:
    return Declined(sentence(clause), "rejected")
