"""The parts of a step that a strategy can take over, so that none has to know another by name."""

from enum import Enum


class Resource(Enum):
    """Each value says, after a strategy's name, what claiming the resource means."""

    BATCH = "splits the batch"
    PRECISION = "lowers the precision"
    OPERATORS = "hides the operators in compiled code"
    OPERATOR_ORDER = "puts operators off until their results are needed"
    LOGITS = "makes the logits a tile at a time"
    SAVED_TENSORS = "sends what is saved for backward to the host"
    WEIGHTS = "moves weights while the step runs"
    GRADIENT_STORAGE = "frees the gradients"
    GRADIENTS = "sends the gradients to the host"
    UPDATE_ORDER = "updates weights before backward has ended"
    ALL_GRADIENTS = "must see every gradient before it knows whether to update"
    RANKS = "needs several processes"
    REDUCTION = "reduces the gradients itself"
    BUCKETS = "holds the gradients in buckets"
    STATE_ROWS = "shards the optimizer's state already"
    LAUNCHES = "replays the kernels without Python"
    ALLOCATOR = "changes how the allocator grows"
