"""Indices are checked before a kernel could meet them."""

import pytest
import torch
import torch.nn.functional as F

from leanstep.tracing.indices import CheckedIndices

TABLE = torch.zeros(4, 4)
USES = [
    lambda i: TABLE[:, i],
    lambda i: TABLE.clone().index_put_((i,), torch.ones(4)),
    lambda i: TABLE.index_select(1, i),
    lambda i: TABLE.index_add(0, i, TABLE[:2]),
    lambda i: TABLE.gather(1, i[None]),
    lambda i: TABLE.scatter_reduce(1, i[None], TABLE, "amax"),
    lambda i: F.embedding(i, TABLE),
    lambda i: F.cross_entropy(TABLE[:2], i.where(i > 0, -100)),
]


@pytest.mark.parametrize("use", USES)
def test_only_those_out_of_range_are_stopped(use):
    with CheckedIndices():
        use(torch.tensor([0, 3]))
        with pytest.raises(IndexError, match="is given index 4, which is out of range"):
            use(torch.tensor([0, 4]))
