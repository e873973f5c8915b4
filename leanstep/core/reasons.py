"""Why something cannot be done. Code decides by the code; the text is only ever shown."""

from dataclasses import dataclass
from enum import Enum, auto


class Code(Enum):
    OTHER = auto()
    FORWARD_HOOK = auto()  # a module has one, which recomputation would fire twice
    BATCH_NORM = auto()  # statistics are taken over the whole batch
    SHARED_DRAW = auto()  # one random value serves the whole batch
    NOT_UNDERSTOOD = auto()  # nothing shows that rows meet, and nothing shows that they do not
    LARGER = auto()  # a strategy took more memory than was predicted, which a little more room may cure
    LASTING = auto()  # planning again would end the same way
    SPLIT_DIFFERS = auto()  # on real data, micro-batches gave other gradients than the whole batch


@dataclass(frozen=True)
class Reason:
    text: str
    code: Code = Code.OTHER

    def __str__(self) -> str:
        return self.text
