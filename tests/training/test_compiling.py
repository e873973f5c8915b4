"""compile=True against the plain loop. Generating code is left out, since it takes minutes on a CPU."""

from functools import partial

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager

from leanstep.strategies import compiling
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
    compiling._compiled.cache_clear()
    torch.compiler.reset()


@pytest.mark.parametrize(("precision", "autocast"), [("no", None), ("bf16", torch.bfloat16)])
def test_the_blocks_and_the_loss_compile_once_and_give_the_same_weights(precision, autocast, graphs):
    run = lean(CASE, plan=PLAN, compile=True, mixed_precision=precision)
    assert plain(CASE, autocast=autocast).error(run) < (0.02 if autocast else 1e-4)
    assert len(graphs) == 3  # one for all blocks, and the loss's two kernels
