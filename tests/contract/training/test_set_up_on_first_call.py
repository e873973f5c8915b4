"""Models that register hooks, layers or weights in their first forward pass."""

import pytest
import torch
from torch import nn

from leanstep import UsageError
from leanstep.core import tracer
from tests.contract.training.test_recomputation import ALL, stack
from tests.plain import lean, plain


def once(set_up):
    def twist(block, h, extra):
        if not hasattr(block, "is_set_up"):
            set_up(block)
            block.is_set_up = True
        return h * getattr(block, "gain", 1)

    return stack(twist)


def add_forward_hook(block):
    block.register_forward_hook(lambda module, args, output: output / 2)


def add_gradient_hook(block):
    block.down.weight.register_hook(lambda gradient: gradient / 2)


def add_parameter(block):
    block.gain = nn.Parameter(torch.full((128,), 2.0), requires_grad=False)


def hook_that_fires_once():
    model, make_batch, loss_fn = stack()()

    def double(block, args):
        handle.remove()
        return 2 * args[0]

    handle = model.blocks[1].register_forward_pre_hook(double)
    return model, make_batch, loss_fn


def layer_made_when_missing():
    def run(model, x):
        if not hasattr(model, "mix"):
            model.mix = nn.Linear(16, 16).requires_grad_(False)
        return model.blocks[1](model.blocks[0](model.mix(x)))

    return stack(run=run)()


CASES = {
    "forward hook": once(add_forward_hook),
    "gradient hook": once(add_gradient_hook),
    "parameter": once(add_parameter),
    "hook that fires once": hook_that_fires_once,
    "layer": layer_made_when_missing,
}


def assert_same(expected, run):
    torch.testing.assert_close(run.model.state_dict(), expected.model.state_dict(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("plan", [{}, ALL], ids=["plain", "recomputed"])
@pytest.mark.parametrize("name", CASES)
def test_it_happens_once_in_the_first_real_step(name, plan):
    assert_same(plain(CASES[name]), lean(CASES[name], plan=plan))


@pytest.mark.parametrize("name", CASES)
def test_a_first_step_that_fails_takes_it_back(name, monkeypatch):
    backward = torch.Tensor.backward

    def fail_once(loss):
        if not tracer.simulated():
            monkeypatch.undo()
            raise torch.OutOfMemoryError("CUDA out of memory.")
        backward(loss)

    expected = plain(CASES[name])
    monkeypatch.setattr(torch.Tensor, "backward", fail_once)
    assert_same(expected, lean(CASES[name], verify=False))
    assert torch.Tensor.backward is backward


def test_a_gradient_hook_to_come_keeps_the_batch_whole():
    with pytest.raises(UsageError, match="gradient hook"):
        lean(CASES["gradient hook"], plan={"gradient_accumulation": {"pieces": 2}}, verify=False)


@pytest.mark.parametrize(
    "plan",
    [
        {},
        {"activation_checkpointing": {"blocks": ["layers.0", "layers.1", "layers.2"]}},
        {"gradient_accumulation": {"pieces": 2}},
    ],
    ids=["plain", "recomputed", "cut"],
)
def test_a_loss_on_the_hidden_states_of_a_transformers_model(plan, caplog):
    transformers = pytest.importorskip("transformers")

    def loss_fn(model, ids):
        states = model(ids, output_hidden_states=True, use_cache=False).hidden_states
        return sum(depth * state.sin().mean() for depth, state in enumerate(states))

    def case():
        config = transformers.LlamaConfig(
            vocab_size=50, hidden_size=32, intermediate_size=64, num_hidden_layers=3, num_attention_heads=2
        )
        return transformers.LlamaModel(config), lambda step: torch.arange(48).view(6, 8).roll(step), loss_fn

    assert plain(case).error(lean(case, plan=plan)) < 1e-4
    assert not caplog.records
