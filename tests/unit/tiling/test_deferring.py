"""Putting operators off must not be noticed by code that changes tensors, hooks them or hides operators."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from leanstep.core.faults import PlanViolation
from leanstep.strategies.tiling.deferred import Deferred
from tests.unit.tiling.support import assert_same, randn, tiled, tiling

torch.manual_seed(0)
W, LABELS = randn(4, 20), torch.randint(20, (12,))
LARGE = {"large": 1000}  # x @ W is, and x is not


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, hands_back):
        ctx.save_for_backward(x)
        return x if hands_back else x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.saved_tensors[0], None


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 5


def input_changed_later(x):
    x = x * 1
    pairs = x[:, None] - x
    x.mul_(3)
    return pairs.exp().sum(1) + x


def both_directions(x):
    scores = x @ x.cos().T
    return F.cross_entropy(scores, torch.arange(12)) + F.cross_entropy(scores.T, torch.arange(12))


def hooked(x):
    logits = x @ W
    logits.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return logits.logsumexp(1) + logits[:, 0]


def changed_after_reading(x):
    logits = (x @ W) * 1
    column, before = logits[:, 1], logits.sum(1)
    assert len(logits.tolist()) == 12
    logits.mul_(2)
    return column + before + logits.mean(1)


def changed_without_gradient(x):
    logits = (x @ W) * 1
    with torch.no_grad():
        logits.clamp_(-1, 1)
    logits.data[:, 0] += 1
    return logits.logsumexp(1)


def second_derivative(x):
    (slope,) = torch.autograd.grad((x @ W).tanh().sum(1).square().sum(), x, create_graph=True)
    return slope.square().sum(1)


def third_derivative(x):
    (slope,) = torch.autograd.grad((x @ W).tanh().sum(), x, create_graph=True)
    (curve,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
    return slope[:, 1] - curve[:, 0]


def scattered_in_place(x):
    total = torch.ones(20, 20, dtype=x.dtype)
    total.index_add_(0, LABELS, (x @ W).tanh())
    return total.sum(0)


def frozen_in_between(x):
    W.requires_grad_(False)
    first = (x @ W).tanh()
    W.requires_grad_(True)
    return (first * (x @ W)).sum(1)


PROGRAMS = {
    "custom function": lambda x: Reversed.apply((x @ W).tanh(), False).sin().sum(1),
    "custom function that returns its input": lambda x: Reversed.apply((x @ W).tanh(), True).sin().sum(1),
    "checkpoint": lambda x: checkpoint(lambda y: (y.sin() @ W.T @ W).tanh(), x @ W, use_reentrant=False).sum(
        1
    ),
    "operator without a rule": lambda x: (x @ W).tanh().median(1).values,
    "mask": lambda x: (x @ W).tanh()[LABELS > 5].logsumexp(1),
    "diagonal filled": lambda x: (x @ W).fill_diagonal_(-9).logsumexp(1),
    "causal rows": lambda x: ((x @ W) + torch.full((12, 20), -9.0, dtype=x.dtype).triu(2)).logsumexp(1),
    "causal columns": lambda x: ((x @ W) * torch.ones(12, 20, dtype=x.dtype).tril(-1)).logsumexp(0),
    "filled later": lambda x: torch.ones(12, 20, dtype=x.dtype).index_copy_(0, LABELS[:1] % 9, (x @ W)[:1]),
    "vmap": lambda x: torch.vmap(lambda row: (row @ W).tanh().sum())(x),
    "teacher": lambda x: F.kl_div(
        (x @ W).log_softmax(1), (x.cos() @ W).detach().softmax(1), reduction="batchmean"
    ),
    **{
        program.__name__: program
        for program in (
            input_changed_later,
            hooked,
            both_directions,
            changed_after_reading,
            changed_without_gradient,
            second_derivative,
            third_derivative,
            scattered_in_place,
            frozen_in_between,
        )
    },
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_result_is_the_plain_one(name):
    assert_same(PROGRAMS[name], randn(12, 4), weights=[W], **LARGE)


def hooked_too_late(x):
    logits = x @ W
    logits.logsumexp(1).sum().item()
    logits.register_hook(torch.neg)


def small_view_changed(x):
    logits = (x @ W) * 1
    column = logits[:, 0]
    column.tolist()
    column.zero_()
    return logits.sum()


def changed_by_custom_function(x):
    logits = (x @ W) * 1
    Doubled.apply(logits)
    return logits.sum()


def changed_behind_our_back(x):
    x = x * 1
    logits = x @ W
    torch.ops.aten.mul_.Scalar(x, 2)
    return logits.sum()


@pytest.mark.parametrize(
    "program", [hooked_too_late, small_view_changed, changed_by_custom_function, changed_behind_our_back]
)
def test_what_would_be_noticed_is_refused(program):
    with pytest.raises(PlanViolation):
        tiled(program, randn(12, 4), **LARGE)


def test_a_users_mistake_raises_torchs_own_error():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        tiled(lambda x: (x @ W) @ W, randn(12, 4), **LARGE)


def test_metrics_share_the_losss_pass_over_the_tiles():
    def program(x):
        logits = x @ W
        return F.cross_entropy(logits, LABELS), logits.logsumexp(1).square().mean(), logits.argmax(1)

    (region,) = (r for r in assert_same(program, randn(12, 4), weights=[W], **LARGE) if "mm" in r)
    assert region.count("mm") == 1 and {"argmax", "logsumexp", "nll_loss_forward"} <= set(region)


def test_what_outlives_the_scope_has_the_values_that_it_had_inside():
    x, weight, kept = randn(12, 4), W.detach().clone(), []
    expected = x @ weight
    tiled(lambda x: kept.append(x @ weight), x, **LARGE)
    weight.zero_()
    torch.testing.assert_close(copy.deepcopy(kept[0].detach()), expected)


def test_a_loop_of_the_users_can_finish_the_loss_and_read_metrics_after_the_update():
    layer, x = nn.Linear(4, 20).double(), randn(12, 4)
    expected = layer(x)
    (slope,) = torch.autograd.grad(F.cross_entropy(expected, LABELS), layer.weight)
    with tiling(**LARGE) as (scope, regions):
        logits = layer(x)
    F.cross_entropy(logits, LABELS).backward()
    scope.graph.before_update(list(layer.parameters()))
    torch.testing.assert_close(layer.weight.grad, slope)
    torch.optim.SGD(layer.parameters(), lr=100).step()
    assert type(logits) is Deferred and regions
    torch.testing.assert_close(logits.amax(1).tolist(), expected.amax(1).tolist())


def test_each_weights_gradient_arrives_once():
    weight, arrivals = randn(4, 20), []
    weight.register_post_accumulate_grad_hook(arrivals.append)
    loss, regions = tiled(lambda x: (x @ weight).tanh().sum() * (x.cos() @ weight).exp().sum(), randn(12, 4))
    loss.backward()
    assert len(regions) == 2 and len(arrivals) == 1


@pytest.mark.parametrize("read_early", [False, True])
def test_backward_and_later_readers_see_the_draws_of_forward(read_early):
    def program(x):
        dropped = F.dropout(x.expand(12, 40) * 1, 0.5) * (torch.rand_like(x.expand(12, 40)) < 0.9)
        rows = dropped.sum(1)
        if read_early:
            rows.tolist()
        return rows, dropped.sum(0)

    x = torch.ones(12, 1, dtype=torch.float64, requires_grad=True)
    (rows, columns), regions = tiled(program, x, **LARGE)
    assert any("bernoulli" in region for region in regions)
    torch.testing.assert_close(torch.autograd.grad(rows.sum(), x)[0][:, 0], rows)  # since x is 1
    torch.testing.assert_close(rows.sum(), columns.sum())
    assert 0.7 < rows.mean() / 40 < 1.1 and not torch.equal(rows[:4], rows[4:8])


def test_autocast_gives_the_types_and_values_of_plain_code():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True), torch.randn(9, 5, 16)
    with torch.autocast("cpu", torch.bfloat16):
        expected, (result, regions) = layer(x).mean(1), tiled(lambda x: layer(x).mean(1), x)
    torch.testing.assert_close(result, expected, rtol=0.02, atol=0.02)
    assert len(regions) == 1


def test_a_chain_that_is_read_at_each_link_is_not_run_again_from_its_start():
    def program(x):
        x = x @ W
        for _ in range(12):
            x = (x * x.sin()).tanh() + x
            x.mean().item()
        return x.sum(1)

    regions = assert_same(program, randn(12, 4), weights=[W], **LARGE)
    assert sum(region.count("tanh") for region in regions) <= 3 * 12


def test_backward_leaves_out_the_products_whose_results_it_does_not_read():
    x, down = randn(12, 4), randn(20, 4)
    result, regions = tiled(lambda x: x + 2 * ((x @ W).tanh() @ down), x, **LARGE)
    with FlopCounterMode(display=False) as counter:
        result.sum().backward(inputs=[x, down])
    # The first product again, and both gradients of each.
    assert regions and counter.get_total_flops() == 5 * 2 * 12 * 4 * 20
