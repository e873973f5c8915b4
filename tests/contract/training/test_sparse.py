import pytest
import torch
from torch import nn

from tests.plain import lean, plain, row

NODES = 1500
pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant")


class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.nodes, self.weights = nn.Parameter(torch.randn(NODES, 8)), nn.Parameter(torch.rand(7))
        edges = torch.randint(NODES, (2, 4000))
        self.register_buffer("edges", torch.cat([edges, edges[:, :50]], 1))  # some twice
        self.register_buffer("kinds", torch.randint(7, (4050,)))

    def forward(self, picked):
        adjacency = torch.sparse_coo_tensor(self.edges, self.weights[self.kinds], (NODES, NODES))
        return torch.sparse.mm(adjacency, torch.sparse.mm(adjacency, self.nodes).tanh())[picked]


def graph():
    return (
        Graph(),
        lambda step: torch.randint(NODES, (64,)),
        lambda model, batch: model(batch).square().mean(),
    )


def test_the_dense_gradient_is_never_built():
    reference = plain(graph, measure=True)
    assert reference.peak > 4 * NODES**2
    run = lean(graph, budget=reference.peak // 4, measure=True)
    assert row(run.trainer.report(), "sparse_products").status == "chosen"
    assert run.peak < reference.peak // 4
    assert reference.error(run) < 1e-4


def test_sparse_embedding_gradients_are_clipped_and_not_fused():
    def case():
        model = nn.Sequential(nn.Embedding(500, 16, sparse=True), nn.Linear(16, 1))
        return model, lambda step: torch.randint(500, (32,)), lambda m, b: m(b).square().mean()

    def dense():
        model, make_batch, loss_fn = case()
        model[0].sparse = False
        return model, make_batch, loss_fn

    def optimizer(model):
        return torch.optim.SGD(model.parameters(), lr=0.1)

    plan = {"lean_update": {}, "gradient_accumulation": {"pieces": 3}}
    run = lean(case, optimizer=optimizer, max_grad_norm=0.05, plan=plan)
    assert plain(dense, optimizer=optimizer, clip=0.05).error(run) < 1e-4
