"""TRL never builds the logits, but its head works in a tile of a fixed size, whatever the budget."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

_FEWEST_TOKENS = 16
# The tile's share of the budget. Without Triton, several copies of it are made.
_SHARE_ON_A_CARD, _SHARE_ON_THE_CPU = 1 / 16, 1 / 64


@contextmanager
def head_within(model: Any, budget: int, *, on_cpu: bool) -> Iterator[None]:
    """Inside, the tile is no wider than the vocabulary, and has only as many tokens as suit the budget."""
    utilities, kernel = (
        sys.modules.get(name) for name in ("trl.trainer.utils", "trl.kernels.chunked_logprob")
    )
    classes = getattr(utilities, "_CHUNKED_LOGPROB_CHUNK_SIZE", None)
    tokens = getattr(kernel, "TOKEN_CHUNK_SIZE", None)
    head = model.get_output_embeddings() if classes and hasattr(model, "get_output_embeddings") else None
    with ExitStack() as undo:
        if classes and tokens and hasattr(head, "out_features"):
            classes = min(classes, head.out_features)  # type: ignore[union-attr]
            while tokens > _FEWEST_TOKENS and 4 * tokens * classes > budget * (
                _SHARE_ON_THE_CPU if on_cpu else _SHARE_ON_A_CARD
            ):
                tokens //= 2
            undo.enter_context(patch.object(utilities, "_CHUNKED_LOGPROB_CHUNK_SIZE", classes))
            undo.enter_context(patch.object(kernel, "TOKEN_CHUNK_SIZE", tokens))
        yield
