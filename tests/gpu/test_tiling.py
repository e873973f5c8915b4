"""Tiles with CUDA's own kernels, generator and index widths."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.contract.training import test_must_fit as cases
from tests.plain import lean, plain
from tests.unit.tiling.support import tiled

pytestmark = pytest.mark.gpu
# The teacher stays on the CPU, and the other two are split, not tiled.
LEFT_OUT = (cases.distillation, cases.detection, cases.heat_equation)


@pytest.mark.parametrize("case", [case for case in cases.BUDGETS if case not in LEFT_OUT])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_it_trains_as_the_plain_loop_does(case, dtype):
    plan = {"tiling": {"tile": 2**20}} | ({"mixed_precision": {"dtype": "bf16"}} if dtype else {})
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        reference = plain(case, steps=2, device="cuda", autocast=dtype)
        run = lean(case, steps=2, device="cuda", plan=plan, verify=False)
    assert reference.error(run) < (0.05 if dtype else 1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_backward_sees_the_draws_of_attention_and_dropout(dtype):
    """The result is linear in the values, so its sum is that of each value times its gradient."""
    queries, values = torch.randn(2, 24, 4, 64, 32, device="cuda", dtype=dtype)
    values.requires_grad_()

    def attend(values):
        mixed = F.scaled_dot_product_attention(queries * 1, queries, values, dropout_p=0.5)
        return F.dropout(mixed, 0.5).float().sum((1, 2, 3))

    sums, regions = tiled(attend, values)
    sums.sum().backward()
    assert any("attention" in name for region in regions for name in region)
    expected = (values.float() * values.grad).sum((1, 2, 3))
    assert (sums - expected).norm() < 0.02 * sums.norm()


def test_a_tensor_of_more_than_two_to_the_31_elements():
    x = torch.randn(2**17 + 64, 16, device="cuda", requires_grad=True)
    mlp = nn.Sequential(nn.Linear(16, 2**14), nn.SiLU(), nn.Linear(2**14, 16)).cuda()
    result, _ = tiled(mlp, x, large=2**28, tile=2**30, tiles=None)
    (gradient,) = torch.autograd.grad(result.square().sum(), x)
    expected = mlp(x[-128:])
    torch.testing.assert_close(result[-128:], expected, rtol=1e-3, atol=1e-4)
    expected = torch.autograd.grad(expected.square().sum(), x)[0]
    torch.testing.assert_close(gradient[-128:], expected[-128:], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("cap", [None, 3.0])
def test_a_frozen_head_in_bfloat16(cap):
    def case():
        def loss_fn(model, ids):
            logits = model(ids) if cap is None else torch.tanh(model(ids) / cap) * cap
            return F.cross_entropy(logits.float(), ids.roll(1))

        model = nn.Sequential(nn.Embedding(4000, 64), nn.Linear(64, 4000).requires_grad_(False))
        return model.bfloat16(), lambda step: torch.randint(4000, (1100,)), loss_fn

    def optimizer(model):
        return torch.optim.SGD(model[0].parameters(), lr=1000)

    options = {"device": "cuda", "optimizer": optimizer}
    run = lean(case, plan={"sliced_loss": {"tile": 2**21}}, **options)
    assert plain(case, **options).error(run) < 0.05


def test_a_graph_is_verified_on_a_sample_whose_edges_are_valid():
    run = lean(cases.graph_attention, steps=1, device="cuda", plan={"tiling": {"tile": 2**20}})
    assert run.trainer.report().verification.status == "verified"
