"""compile=True against the plain loop. Generating code is left out, since it takes minutes on a CPU."""

from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.backends.debugging import aot_eager

from leanstep.runtime import eager
from leanstep.strategies import compiled_blocks
from leanstep.strategies.compiled_memory import as_if_compiled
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


def saved_bytes(block, run):
    weights, saved = {p.untyped_storage() for p in block.parameters()}, set()
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda t: (saved.add(t.untyped_storage()), t)[1], lambda t: t
    )
    with hooks, torch.autocast("cpu", torch.bfloat16):
        run()
    return sum(storage.nbytes() for storage in saved - weights)


class Gated(nn.Module):
    """Adapters whose sums are copied first, as on a quantized layer, and a norm that is written out."""

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(*sizes) for sizes in ((32, 128), (32, 128), (128, 32)))
        self.adapters = nn.ModuleList(nn.Sequential(nn.Linear(32, 4), nn.Linear(4, 128)) for _ in range(2))

    def forward(self, x):
        normed = (x.float() * x.float().square().mean(-1, keepdim=True).rsqrt()).to(x.dtype)
        gate, up = (
            base(normed).clone() + 2 * adapter(normed.float())
            for base, adapter in zip((self.gate, self.up), self.adapters, strict=True)
        )
        return x + self.down(nn.functional.silu(gate) * up)


@pytest.mark.parametrize("make", [Gated, lambda: models.Residual(32, nn.LayerNorm(128), nn.Tanh())])
def test_a_simulated_block_saves_what_the_compiler_does(make):
    block, x = make(), torch.randn(2048, 32, dtype=torch.bfloat16, requires_grad=True)
    compiled = torch.compile(block.forward, backend="aot_eager_decomp_partition")
    saved_bytes(block, lambda: compiled(x))
    truth = saved_bytes(block, lambda: compiled(x))
    torch.compiler.reset()
    assert saved_bytes(block, lambda: as_if_compiled(block, x)) == pytest.approx(truth, rel=0.03)
    assert saved_bytes(block, lambda: block(x)) > 1.2 * truth


def test_a_simulated_block_may_be_a_long_chain_or_read_a_sparse_matrix():
    def block(x, matrix):
        for _ in range(1000):
            x = x + 1
        return torch.sparse.mm(matrix, x.sin())

    x = torch.ones(4, 4, requires_grad=True)
    as_if_compiled(block, x, torch.eye(4).to_sparse()).sum().backward()
    assert x.grad.shape == x.shape
