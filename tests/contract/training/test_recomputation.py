"""A block is recomputed exactly, or left alone."""

import random

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from leanstep import UsageError
from tests import models
from tests.plain import lean, plain, row

ALL = {"activation_checkpointing": {"blocks": ["blocks.0", "blocks.1"]}}


class Block(nn.Module):
    def __init__(self, twist):
        super().__init__()
        self.up, self.down, self.twist = nn.Linear(16, 128), nn.Linear(128, 16), twist
        self.register_buffer("average", torch.ones(128))
        self.calls, self.numpy, self.python = 0, numpy.random.default_rng(0), random.Random(0)

    def forward(self, x, *, extra=None):
        return x + self.down(self.twist(self, self.up(x), extra).tanh())


class Stack(nn.Module):
    def __init__(self, twist, run):
        super().__init__()
        self.blocks, self.head, self.run = (
            nn.ModuleList(Block(twist) for _ in range(3)),
            nn.Linear(16, 5),
            run,
        )

    def forward(self, x):
        return self.head(self.run(self, x))


def in_turn(model, x):
    for block in model.blocks:
        x = block(x)
    return x


def stack(twist=lambda block, h, extra: h, run=in_turn, rows=24):
    def case():
        random.seed(0)
        numpy.random.seed(0)
        return Stack(twist, run), models.labelled(rows), models.classify

    return case


def counting(block, h, extra):
    block.calls += 1
    return h * (1 + 0.1 * block.calls)


def rebinding(block, h, extra):
    block.average = 0.5 * block.average + 0.5 * h.detach().abs().mean(0)
    return h / block.average


def through_data(block, h, extra):
    block.average.data.mul_(0.9)
    return h * block.average.clone()


class Cache:
    def __init__(self):
        self.keys = []


def appending(block, h, cache):
    keys = cache.keys if isinstance(cache, Cache) else cache
    keys.append(h)
    return torch.stack(keys).mean(0)


def sharing(make):
    def run(model, x):
        extra = make()
        for block in model.blocks:
            x = block(x, extra=extra)
        return x

    return run


def changing_the_keyword(model, x):
    shift = torch.zeros(128)
    for block in model.blocks:
        x = block(x, extra=shift)
        shift += 0.5
    return x


def toggled(model, x):
    model.blocks[0].eval()
    x = in_turn(model, x)
    model.blocks[0].train()
    return x


CASES = {
    "python": stack(lambda b, h, e: h * random.random()),
    "numpy": stack(lambda b, h, e: h * numpy.random.rand()),
    "own numpy": stack(lambda b, h, e: h * b.numpy.random()),
    "own python": stack(lambda b, h, e: h * b.python.random()),
    "counter": stack(counting),
    "rebound buffer": stack(rebinding),
    "buffer through data": stack(through_data),
    "cache object": stack(appending, sharing(Cache)),
    "cache list": stack(appending, sharing(list)),
    "keyword changed later": stack(lambda b, h, e: h + e, changing_the_keyword),
    "called several times": stack(counting, lambda m, x: in_turn(m, in_turn(m, x))),
    "mode switched": stack(lambda b, h, e: nn.functional.dropout(h, 0.5, b.training), toggled),
}


@pytest.mark.parametrize("name", CASES)
def test_side_effects_happen_once_and_replay(name):
    reference, run = plain(CASES[name]), lean(CASES[name], plan=ALL)
    assert reference.error(run) < 1e-6
    assert [block.calls for block in run.model.blocks] == [block.calls for block in reference.model.blocks]


def test_a_switch_that_differs_between_calls_only_on_later_steps():
    def run(model, x):
        for sign in (1, -1):
            model.blocks[0].gain = 1 + sign * 0.1 * model.later
            x = model.blocks[0](x)
        return x

    def case():
        model, make_batch, loss_fn = stack(lambda block, h, extra: h * block.gain, run)()
        model.blocks[0].gain = 1.0
        return model, lambda step: setattr(model, "later", step) or make_batch(step), loss_fn

    assert plain(case).error(lean(case, plan={"activation_checkpointing": {"blocks": ["blocks.0"]}})) == 0


def test_gradients_taken_inside_the_loss():
    def case():
        def loss_fn(model, batch):
            x = batch[0].detach().requires_grad_()
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            return slope.square().mean()

        return stack(counting)()[0], models.labelled(), loss_fn

    assert plain(case).error(lean(case, plan=ALL)) < 1e-5


def test_state_that_cannot_be_seen_is_caught_by_verification():
    def case():
        def twist(block, h, extra):
            drifts = block is model.blocks[0] and torch._C._current_graph_task_id() >= 0
            return (h - h.mean(0)) * (2 if drifts else 1)

        model = stack(twist)()[0]
        return model, models.labelled(2048), models.classify

    with pytest.raises(UsageError, match="failed verification"):
        lean(case, plan=ALL)
    reference = plain(case, measure=True)
    run = lean(case, budget=int(0.9 * reference.peak))
    assert reference.error(run) < 1e-5
    assert "blocks.0 gave other gradients" in row(run.trainer.report(), "activation_checkpointing").reason


def test_blocks_with_hooks_are_left_alone():
    def case():
        model, make_batch, loss_fn = stack()()
        model.blocks[0].up.register_forward_hook(lambda *_: None)
        return model, make_batch, loss_fn

    with pytest.raises(UsageError, match="forward hook"):
        lean(case, plan=ALL)


def test_the_models_own_checkpointing_and_autocast_are_not_doubled():
    def run(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            for block in model.blocks:
                x = checkpoint(block, x, use_reentrant=False)
        return x

    report = lean(stack(run=run), steps=1, mixed_precision="auto").trainer.report()
    assert "already checkpoints" in row(report, "activation_checkpointing").reason
    assert "already uses autocast" in row(report, "mixed_precision").reason


def test_a_transformer_with_its_cache_on_and_lora():
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    def case():
        sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2, "vocab_size": 200}
        model = LlamaForCausalLM(
            LlamaConfig(num_hidden_layers=3, attention_dropout=0.1, use_cache=True, **sizes)
        )
        model = get_peft_model(model, LoraConfig(init_lora_weights=False, lora_dropout=0.1)).train()

        def make_batch(step):
            return dict.fromkeys(("input_ids", "labels"), torch.randint(200, (4, 32)))

        return model, make_batch, lambda model, batch: model(**batch).loss

    reference = plain(case, measure=True)
    run = lean(case, plan={"activation_checkpointing": {}, "sliced_loss": {}}, measure=True)
    assert reference.error(run) < 1e-4
    assert run.peak < 0.7 * reference.peak


def test_runs_of_a_flat_sequential_are_blocks():
    def case():
        layers = [part for _ in range(12) for part in (nn.Linear(16, 16), nn.BatchNorm1d(16), nn.GELU())]
        return nn.Sequential(*layers, nn.Linear(16, 5)), models.labelled(4096), models.classify

    reference = plain(case, measure=True)
    run = lean(case, budget=int(0.65 * reference.peak), measure=True)
    assert reference.error(run) < 1e-4
    assert run.peak < 0.65 * reference.peak


def test_buffers_that_the_user_replaces_between_steps():
    case = models.classifier(extra=lambda: [nn.BatchNorm1d(64)])
    run = lean(case, steps=1, plan={"activation_checkpointing": {}})
    run.model.double().float()
    for step in (1, 2):
        run.trainer.step(models.labelled()(step))
    assert plain(case).error(run) == 0


def test_a_tensor_outside_the_model_changes_once_a_step():
    total = torch.zeros(())

    def twist(block, h, extra):
        total.add_(1)
        return h

    with pytest.raises(UsageError, match="outside the model"):
        lean(stack(twist), plan=ALL)
    lean(stack(twist))
    assert total == 3 * 3


def test_a_counter_in_the_loss_counts_only_real_steps():
    def case():
        calls = 0

        def loss_fn(model, batch):
            nonlocal calls
            calls += 1
            return models.classify(model, batch) * min(1, calls / 10)

        return stack()()[0], models.labelled(), loss_fn

    assert plain(case).error(lean(case, plan=ALL)) == 0
    with pytest.raises(UsageError, match="not shown to be exact"):
        lean(case, plan={"gradient_accumulation": {"pieces": 2}})
