"""What the user has asked for, besides a budget."""

from dataclasses import dataclass

from leanstep.core.errors import UsageError


@dataclass(frozen=True)
class Options:
    mixed_precision: str = "auto"
    allow_inexact_split: bool = False
    verify: bool = False  # real data will check the plan, and what a trace cannot prove
    compile: bool = False
    ranks: int = 1
    train: bool = True
    explains: bool = False  # a report will follow, so the traces that it needs are made once
    own_micro_batch: int | None = None  # of a script that accumulates already

    def __post_init__(self) -> None:
        if self.mixed_precision not in ("auto", "no", "bf16", "fp16"):
            raise UsageError(
                f"mixed_precision is {self.mixed_precision!r}. Use 'auto', 'no', 'bf16' or 'fp16'."
            )
