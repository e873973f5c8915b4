"""What a report is made of: plain data that holds no tensors."""

from dataclasses import dataclass, field
from typing import Any, Literal

Source = Literal["predicted", "measured"]
Status = Literal["chosen", "not_needed", "rejected", "unavailable"]
Numerics = Literal["identical", "reordered_sums", "other_random_draws", "lower_precision", "inexact"]


@dataclass
class TensorInfo:
    bytes: int
    shape: list[int]
    dtype: str
    category: str
    op: str
    module: str
    source: str


@dataclass
class TimelinePoint:
    """The highest moment of one stretch of the step."""

    phase: str
    by_category: dict[str, int]


@dataclass
class Footprint:
    source: Source
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    host_bytes: int = 0
    peak_phase: str = ""
    by_category: dict[str, int] = field(default_factory=dict)  # alive at the peak
    by_module: dict[str, int] = field(default_factory=dict)  # alive at the peak; "" is the root
    by_phase: dict[str, int] = field(default_factory=dict)  # the peak of each phase
    at_rest_bytes: list[int] = field(default_factory=list)  # before step 1, then after each step
    timeline: list[TimelinePoint] = field(default_factory=list)  # the last step
    step_seconds: float | None = None


@dataclass
class StrategyRow:
    """Chosen rows form a chain: each one's "before" is the previous one's "after"."""

    name: str
    status: Status
    reason: str
    before_bytes: int | None = None
    after_bytes: int | None = None
    before_seconds: float | None = None
    after_seconds: float | None = None
    numerics: Numerics = "identical"
    in_total: bool = True  # False for what the plain loop has already
    source: Source = "predicted"

    @property
    def counts_reserved(self) -> bool:
        """Report format 1 has one row whose bytes are reserved, not allocated, and tells it by name."""
        return self.name == "expandable_segments"


@dataclass
class Finding:
    kind: str
    title: str
    evidence: str
    remedy: str


@dataclass
class Verification:
    status: Literal["verified", "unverified"]
    detail: str  # what was compared, or why nothing was
    difference: float | None = None  # relative, of the gradients, at the user's own precision
    precision_difference: float | None = None


@dataclass
class BatchScaling:
    """The baseline's peak, split into what grows with the batch and what does not."""

    batch_size: int
    fixed_bytes: int
    bytes_per_row: int
    largest_plain: int | None = None  # None: no limit was found
    largest_with_strategies: int | None = None


@dataclass
class Candidate:
    """A plan that the search tried."""

    summary: str
    peak_bytes: int
    step_seconds: float
    fits: bool


@dataclass
class BenchRow:
    """One plan, run in a process of its own."""

    name: str
    plan: dict[str, Any]
    outcome: Literal["ran", "out_of_memory", "failed"]
    detail: str = ""
    predicted: Footprint | None = None
    measured: Footprint | None = None
