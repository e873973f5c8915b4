"""compile=True against the plain loop. Generating code is left out, since it takes minutes on a CPU."""

from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.backends.debugging import aot_eager

from leanstep.runtime import eager
from leanstep.strategies import compiled_blocks
from tests import models
from tests.plain import lean, plain

CASE = models.language(vocabulary=1003, width=32, depth=3, rows=4, length=16)
PLAN = {
    "compile": {},
    "sliced_loss": {"tile": 64 * 128},
    "activation_checkpointing": {"blocks": ["layers.0"]},
}


@pytest.fixture
def graphs(monkeypatch):
    found = []

    def backend(graph, inputs):
        found.append(graph)
        return aot_eager(graph, inputs)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    yield found
    eager._compiled.cache_clear()
    torch.compiler.reset()


@pytest.mark.parametrize(("precision", "autocast"), [("no", None), ("bf16", torch.bfloat16)])
def test_the_blocks_and_the_loss_compile_once_and_give_the_same_weights(precision, autocast, graphs):
    run = lean(CASE, plan=PLAN, compile=True, mixed_precision=precision)
    assert plain(CASE, autocast=autocast).error(run) < (0.02 if autocast else 1e-4)
    assert len(graphs) == 3  # one for all blocks, and the loss's two kernels


class Penalised(nn.Module):
    """Its penalty is a mean over the labelled rows, whose number a split must see."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x, mask):
        x = x + self.linear(x).tanh()
        return x, (x.square().sum(1) * mask).sum() / mask.sum().clamp(min=1)


def test_counts_inside_a_repeated_block_still_weigh_the_pieces(graphs):
    def loss_fn(model, batch):
        x, total = batch[0], 0
        for block in model:
            x, penalty = block(x, batch[1] > 0)
            total = total + penalty
        return total / 100

    def case():
        return nn.ModuleList(Penalised() for _ in range(3)), models.labelled(24), loss_fn

    plan = {"compile": {}, "gradient_accumulation": {"micro_batch_size": 8}}
    assert plain(case).error(lean(case, plan=plan, compile=True)) < 1e-4


def test_layers_that_the_user_compiled_stay_compiled_in_a_tight_budget(graphs):
    def case():
        model, make_batch, loss_fn = CASE()
        for layer in model.layers:
            layer.compile()
        return model, make_batch, loss_fn

    reference = plain(CASE, measure=True)
    run = lean(case, budget=int(0.8 * reference.peak))
    assert reference.error(run) < 1e-4
    assert "compile" in run.trainer._controller.record.decision.plan and graphs


@pytest.mark.parametrize("fault", ["gives another result", "compiling failed"])
def test_a_compiler_that_is_wrong_or_fails_is_given_up(fault, monkeypatch, caplog):
    def backend(graph, inputs):
        assert fault == "gives another result"
        return lambda *inputs: [2 * output for output in graph(*inputs)]

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    try:
        assert plain(CASE).error(lean(CASE, compile=True)) < 1e-4 and fault in caplog.text
    finally:
        torch.compiler.reset()


def test_once_compiling_has_taken_too_long_new_shapes_run_as_they_are(graphs, monkeypatch):
    monkeypatch.setattr(compiled_blocks, "MOST_SECONDS", 0)
    case = models.language(depth=3, rows=4, length=lambda step: 16 - step)
    assert plain(case).error(lean(case, compile=True)) < 1e-4 and len(graphs) == 1
