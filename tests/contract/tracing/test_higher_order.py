"""Under observation, torch.cond and its kind would fail obscurely, or leave weights without a gradient."""

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import leanstep


def branch(x, function):
    return torch.cond(x.sum() > 0, function, torch.cos, (x,))


def attend(x):
    heads = x[None, None]
    return flex_attention(heads, heads, heads, score_mod=lambda score, *_: 2 * score)[0, 0]


LOSSES = {
    "only the branch needs a gradient": lambda model, x: model[0](branch(x, lambda x: model[1](x))).sum(),
    "the operand needs one too": lambda model, x: branch(model[0](x), lambda x: model[1](x)).sum(),
    "attention": lambda model, x: model(attend(x)).sum(),
}


def watch(model, optimizer, loss_fn, batch):
    with leanstep.watch(device="cpu"):
        loss_fn(model, batch).backward()


def train(model, optimizer, loss_fn, batch):
    leanstep.LeanTrainer(model, optimizer, loss_fn, device="cpu").step(batch)


def plan(*workload):
    leanstep.plan(*workload, gpu="h100")


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("use", [watch, train, plan])
@pytest.mark.parametrize("name", LOSSES)
def test_they_are_refused_with_a_way_out(name, use):
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    before = [weight.clone() for weight in model.parameters()]
    way_out = "scaled_dot_product_attention" if name == "attention" else "Python's `if`"
    with pytest.raises(leanstep.UsageError, match=way_out):
        use(model, torch.optim.SGD(model.parameters()), LOSSES[name], torch.ones(8, 16))
    assert all(map(torch.equal, model.parameters(), before))
