"""A recording of a step: every allocation, release and operator, in order."""

from dataclasses import dataclass, field
from typing import Any, Literal

Category = Literal[
    "parameters",
    "buffers",
    "gradients",
    "optimizer_state",
    "inputs",
    "activations",
    "temporaries",
    "autocast_copies",
    "workspaces",
]
Phase = Literal["setup", "forward", "backward", "optimizer"]


@dataclass(slots=True, eq=False)
class Allocation:
    """One storage. Its category may be corrected later in the trace, as when it becomes a gradient."""

    bytes: int
    category: Category = "temporaries"
    on_host: bool = False
    shape: tuple[int, ...] = ()
    dtype: str = ""
    op: str = ""
    module: str = ""
    source: str = ""
    optional: bool = False  # scratch memory that the kernel does without when memory is short
    pooled: bool = False  # in the pool of CUDA graphs, which hands nothing back
    last_read: int = -1  # in the forward pass, as a count of autograd's nodes. Only a marked step has it


@dataclass(slots=True)
class Release:
    allocation: Allocation


@dataclass(slots=True)
class Operator:
    name: str
    kernels: int = 1  # 0 for a view or a bare allocation
    flops: float = 0.0  # matrix products, convolutions and attention only
    unit: Literal["fp32", "tf32", "half"] = "fp32"
    bytes_moved: int = 0  # device memory read and written
    upload_bytes: int = 0
    download_bytes: int = 0
    syncs: bool = False  # the host waits for the result


@dataclass(slots=True)
class Note:
    """Said by the step through `leanstep.core.tracer`.

    kind        value
    step        None: a step begins
    phase       the Phase that begins
    repeat      how many times the operators from here on count; 1 ends a repeat
    loop        how many times the operators up to the next "end loop" count; loops nest
    tiles       a region's loop over tiles begins; "tile redone" and "end tiles" mark its middle and end
    sync        None: the host waits for the current stream
    fused       None: the step's blocks are compiled
    graph       whether the operators from here on are replayed, with no work for the host
    slower host by what factor the host's cost per operator changes from here on
    stream        the stream that operators go to from here on; None is the main one
    signal      a token, marking this point on the current stream
    wait        a token that the current stream waits for
    busy        seconds for which a collective occupies the current stream
    tensors     what they are, and their allocations: the edges of a module's call, or a gradient
    node        the number of the autograd node that runs from here on
    host        seconds of Python work that no operator shows
    """

    kind: str
    value: Any = None


Event = Allocation | Release | Operator | Note


@dataclass
class Trace:
    events: list[Event] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    uncertain_bytes: int = 0  # how far the guesses may be off; it widens the margin
