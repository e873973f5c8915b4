"""What the trace says of each operator, against what changing one row really does."""

import pytest
import torch
import torch.nn.functional as F

from leanstep.analysis.row_trace import RowTrace
from leanstep.analysis.tags import Rows

ROWS = 7
WEIGHT, KERNEL = torch.randn(6, 6), torch.randn(4, 4, 3)
KEEP_ROWS_APART = {
    "linear": lambda x: F.linear(x, WEIGHT),
    "time first": lambda x: x.permute(1, 0, 2).softmax(0),
    "layer norm": lambda x: F.layer_norm(x, [6]),
    "convolution": lambda x: F.conv1d(x, KERNEL),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "scan in a row": lambda x: x.cumsum(1),
    "sort in a row": lambda x: x.sort(2).values,
    "join in a row": lambda x: torch.cat([x, x.flip(1)], 2),
    "stack in front": lambda x: torch.stack([x, x * 2]),
}
MIX_ROWS = {
    "softmax": lambda x: x.softmax(0),
    "scan": lambda x: x.cumsum(0),
    "shift": lambda x: x.roll(1, 0),
    "reversal": lambda x: x.flip(0),
    "centring": lambda x: x - x.mean(0),
    "batch norm": lambda x: F.batch_norm(x, None, None, training=True),
    "pairs": lambda x: x[:, 0] @ x[:, 1].t(),
    "attention across": lambda x: F.scaled_dot_product_attention(*[x.transpose(0, 1)] * 3).transpose(0, 1),
}


def tag_after(function):
    x, trace = torch.randn(ROWS, 4, 6), RowTrace(ROWS)
    trace.set_tag(x, Rows(0))
    with trace:
        result = function(x)
    return trace.tag_of(result)


def rows_that_change_with_the_third(function, axis):
    x = torch.randn(ROWS, 4, 6)
    other = x.index_copy(0, torch.tensor([2]), torch.randn(1, 4, 6))
    changed = (function(x) - function(other)).abs().movedim(axis, 0).flatten(1).amax(1) > 1e-5
    return changed.nonzero().flatten().tolist()


@pytest.mark.parametrize("function", KEEP_ROWS_APART.values(), ids=KEEP_ROWS_APART)
def test_the_batch_axis_is_followed(function):
    tag = tag_after(function)
    assert isinstance(tag, Rows) and not tag.doubt
    assert rows_that_change_with_the_third(function, tag.axis) == [2]


@pytest.mark.parametrize("function", MIX_ROWS.values(), ids=MIX_ROWS)
def test_rows_that_meet_are_never_taken_to_be_apart(function):
    assert rows_that_change_with_the_third(function, 0) != [2]
    assert not isinstance(tag_after(function), Rows)
