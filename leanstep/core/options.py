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
    owns_loop: bool = True  # if not, the batch is never split, and the draws must stay the loop's own
    explains: bool = False  # a report will follow, so the traces that it needs are made once

    def __post_init__(self) -> None:
        if self.mixed_precision not in ("auto", "no", "bf16", "fp16"):
            raise UsageError(
                f"mixed_precision is {self.mixed_precision!r}. Use 'auto', 'no', 'bf16' or 'fp16'."
            )
