"""Train a graph network with learned edge weights, where a smaller batch would not help.

    python recipes/graph_model.py [--small] [--budget SIZE]

The backward pass of torch.sparse.mm on a COO matrix builds a dense nodes x nodes gradient. The report
names that tensor and its line, and the trainer computes the same gradient without it.
"""

import argparse

import torch
from torch import nn

from leanstep import LeanTrainer

CLASSES, WIDTH = 4, 16


class GraphNetwork(nn.Module):
    def __init__(self, features, edges):
        super().__init__()
        self.register_buffer("features", features)
        self.register_buffer("edges", edges)
        self.edge_weights = nn.Parameter(torch.full((edges.size(1),), 0.2))
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, nodes):
        x = self.features
        adjacency = torch.sparse_coo_tensor(
            self.edges, self.edge_weights, (len(x), len(x)), check_invariants=False
        )
        for layer in self.layers:
            x = torch.tanh(torch.sparse.mm(adjacency, layer(x)))
        return self.head(x[nodes])


def communities(count):
    """Each node has noisy features, and five neighbours of its own class."""
    nodes = torch.arange(count)
    labels, sources = nodes % CLASSES, nodes.repeat(5)
    targets = (sources + CLASSES * torch.randint(count // CLASSES, sources.shape)) % count
    return (
        torch.randn(CLASSES, WIDTH)[labels] + 2 * torch.randn(count, WIDTH),
        torch.stack([sources, targets]),
        labels,
    )


def loss_fn(model, batch):
    nodes, labels = batch
    return nn.functional.cross_entropy(model(nodes), labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="finish in a few seconds")
    parser.add_argument("--budget")
    args = parser.parse_args()
    count, budget = (2000, "8MiB") if args.small and not torch.cuda.is_available() else (20_000, "256MiB")

    torch.manual_seed(0)
    features, edges, labels = communities(count)
    model = GraphNetwork(features, edges)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    batches = [(nodes, labels[nodes]) for nodes in torch.randperm(count).chunk(10)]

    with LeanTrainer(
        model, optimizer, loss_fn, budget=args.budget or budget, mixed_precision="no"
    ) as trainer:
        losses = trainer.fit(batches, epochs=2).losses
        print(trainer.report())
    print(f"Loss: {losses[0]:.3f} at first, {losses[-1]:.3f} at the end")
    assert losses[-1] < losses[0]


if __name__ == "__main__":
    main()
