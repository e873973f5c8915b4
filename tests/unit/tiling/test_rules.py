"""Every rule against the whole operator, along each axis for which it says yes."""

import random
from itertools import chain

import pytest
import torch
import torch.nn.functional as F

from leanstep import _torch
from leanstep.strategies.tiling import rules
from leanstep.strategies.tiling.operations import Axis, Slicing, Tile, operation_of
from tests.unit.tiling.support import assert_same, randn

torch.manual_seed(0)
X, IMAGES, W = randn(6, 6, 6), randn(6, 6, 6, 6), randn(6, 6)  # equal sizes, so that a wrong axis still runs
IDS, ROW = torch.randint(6, (6, 6, 6)), torch.randint(-6, 6, (6,))
# Each takes a tensor of 6 x 6 x 6.
OPERATORS = {
    "broadcast": lambda x: x * W + x[:, :1] - W[0],
    "where": lambda x: torch.where(IDS > 2, x, W).masked_fill(IDS[0] == 1, 3.0),
    "activations": lambda x: F.logsigmoid(F.gelu(x)) + F.prelu(x, W[0]) + F.softplus(x) * F.hardswish(x),
    "reshape": lambda x: x.reshape(4, 9, 6).flatten(1).view(6, 1, 36).squeeze().unflatten(1, (6, 6)),
    "permute": lambda x: x.permute(2, 0, 1).transpose(1, -1) + x[0].t(),
    "slice": lambda x: F.pad(x[1:, :-1, ::2], (0, 3, 1, 0, 1, 0)),
    "split": lambda x: torch.cat([*x.split([2, 4], 1)[::-1]], 1) + torch.stack(x.unbind(2)[::-1], 1),
    "repeat": lambda x: (
        x[:, :3].repeat(1, 2, 1) + x[:1].expand(6, -1, -1) + x[..., :2].repeat_interleave(3, 2)
    ),
    "softmax": lambda x: x.softmax(0) + x.log_softmax(-1) + x.cumsum(1) + x.logcumsumexp(2),
    "order": lambda x: x.sort(1).values + x.flip(0) + x.roll(2, 2) + x.topk(1, 1).values + x.roll(1),
    "reductions": lambda x: (
        x + x.sum(0) + x.mean((0, 2), keepdim=True) + x.amax(1) + x.logsumexp(-1) + x.mean()
    ),
    "statistics": lambda x: x + x.std(1) + x.max(2).values + x.norm(dim=0) + torch.var_mean(x, 2)[1],
    "constants": lambda x: (
        x + x.argmax(1) + (x > 2).any(0) + (x > -2).all() + x.detach().max() + x.detach().amin(1)
    ),
    "products": lambda x: F.linear(x, W, W[0]) + x @ x + torch.baddbmm(W, x, x.mT) + x[0] @ W[1],
    "einsum": lambda x: torch.einsum("bij,bkj->ibk", x, x) + x.flatten(0, 1).T @ x.flatten(0, 1),
    "distances": lambda x: torch.cdist(x, W) + torch.cdist(x, W, compute_mode="use_mm_for_euclid_dist"),
    "norms": lambda x: F.layer_norm(x, [6], W[0], W[1]) + F.rms_norm(x, [6, 6], W) + F.group_norm(x, 2, W[2]),
    "frozen batch norm": lambda x: F.batch_norm(x, W[0].detach(), W[1].detach().abs(), W[2], W[3]),
    "convolution": lambda x: F.conv1d(x, X[..., :3], W[0], padding=1),
    "pooling": lambda x: F.interpolate(F.max_pool2d(x[:, None], 2) + F.avg_pool2d(x[:, None], 2), 6)[:, 0],
    "attention": lambda x: F.scaled_dot_product_attention(
        x[:, None], x[:, None], X[:, None], IDS[:, None] > 0
    )[:, 0],
    "triangles": lambda x: x.tril() + x[0].diagonal() + torch.eye(6, dtype=x.dtype),
    "label loss": lambda x: (
        x * F.cross_entropy(x, IDS[0], W[0].detach().abs(), ignore_index=1, label_smoothing=0.1)
    ),
    "label losses": lambda x: (
        x + F.cross_entropy(x.flatten(0, 1), IDS[0].flatten(), reduction="none").view(6, 6)
    ),
    "losses": lambda x: (
        x * F.mse_loss(x, X.detach()) + F.binary_cross_entropy_with_logits(x, X.sigmoid(), reduction="sum")
    ),
    "embedding": lambda x: F.embedding(IDS[0], x[0], padding_idx=2),
    "gather": lambda x: x.gather(1, IDS) + x.index_select(2, IDS[0, 0]) + x.gather(0, IDS[:, :1]),
    "index": lambda x: x[ROW] + x[:, ROW] + x[ROW[:, None], ROW] + x[ROW, ROW, ROW] + x[:, ROW, ROW],
    "scatter": lambda x: (
        X.scatter_add(1, IDS, x) + X.index_add(0, IDS[0, 0], x, alpha=2) + x.index_fill(1, ROW[:1] % 6, 1)
    ),
    "scatter reduce": lambda x: x.scatter_reduce(0, IDS, x, "amax") + X.scatter_reduce(2, IDS, x, "sum"),
    "accumulate": lambda x: X.index_put((ROW,), x, accumulate=True) + x.new_ones(6) + torch.full_like(x, 2),
}


class Calls(_torch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args, kwargs or {}))
        return op(*args, **(kwargs or {}))


def factorings(axis):
    yield axis
    for factor in (2, 3):
        if axis.length % factor == 0 and axis.length > factor:
            yield Axis(axis.dim, axis.length // factor, outer=factor)
            yield Axis(axis.dim, axis.length // factor, inner=factor)


@pytest.mark.parametrize("name", OPERATORS)
def test_each_tile_is_that_part_of_the_whole_result(name):
    with torch.no_grad(), Calls() as log:
        OPERATORS[name](X.detach())
    checked = 0
    for op, args, kwargs in log.calls:
        if _torch.written_arguments(op, args, kwargs) or "dense" in _torch.op_name(op):
            continue
        operation, inputs = operation_of(op, args, kwargs)
        inputs = [tensor.detach() for tensor in inputs]
        if not rules.has_rule(operation):
            continue
        for index in range(len(operation.results)):
            whole = operation.result(index, inputs)
            if whole.shape != operation.results[index].shape:
                continue
            for axis in chain.from_iterable(map(factorings, rules.axes_of(operation, index))):
                if isinstance(slicing := rules.slicing(operation, index, axis), Slicing):
                    check_tiles(operation, index, inputs, axis, slicing, whole)
                    checked += 1
    assert checked


def check_tiles(operation, index, inputs, axis, slicing, whole):
    total = None
    for tile in (Tile(0, 1, axis.length), Tile(1, axis.length - 1, axis.length)):
        parts = [
            a.take(tensor, tile) if a else tensor for a, tensor in zip(slicing.axes, inputs, strict=True)
        ]
        part = slicing.run(parts, tile) if slicing.run else operation.result(index, parts)
        if slicing.combine is None:
            torch.testing.assert_close(part, axis.take(whole, tile), msg=f"{operation.op} along {axis}")
        else:
            total = part if total is None else slicing.combine(total, part)
    if total is not None:
        total = total if slicing.base is None else total + inputs[slicing.base]
        torch.testing.assert_close(total, whole, msg=f"{operation.op} along {axis}")


@pytest.mark.parametrize("name", OPERATORS)
def test_gradients_through_each_operator(name):
    assert assert_same(lambda x: OPERATORS[name](x.tanh()).sin(), randn(6, 6, 6), weights=(X, W))


def write_in_place(x):
    x, choice = x.clone(memory_format=torch.contiguous_format), random.randrange(6)
    view = (x, x[1:4], x[:, 2], x.transpose(0, 2), x.view(36, 6), x[..., ::2])[choice]
    random.choice([view.mul_, view.add_, view.fill_, view.clamp_min_])(0.5)
    x[:, ROW[:1]] = 0.25
    x[0] = W
    x[IDS == 3] = -1.0
    return x + view.sum()


@pytest.mark.parametrize("seed", range(25))
def test_random_programs(seed):
    def program(x):
        random.seed(seed)
        values = [x]
        for _ in range(6):
            operator = random.choice([*OPERATORS.values(), *[write_in_place] * 4])
            values.append(operator(random.choice(values[-2:]).sin()) + random.choice(values))
            if random.random() < 0.2:
                values[-1].mean().item()
        return values[-1].sum(random.randrange(3)), values[-2].square().mean()

    torch.manual_seed(seed)
    assert_same(
        program,
        randn(6, 6, 6),
        weights=(X, W),
        **random.Random(seed).choice([{}, {"tile": 4000, "tiles": None}]),
    )
