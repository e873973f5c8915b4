"""Train a text encoder with in-batch negatives, at a batch size whose activations do not fit.

    python recipes/contrastive.py [--small] [--budget SIZE]

Every passage of the batch is a negative for every other query, so accumulating gradients would change
the loss. The trainer runs the encoder in tiles under the whole loss instead, as GradCache does by hand.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

from leanstep import LeanTrainer

WORDS, WIDTH = 1000, 32


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        layers = (nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, 0.0, batch_first=True) for _ in range(2))
        self.layers = nn.Sequential(*layers)

    def forward(self, words):
        return F.normalize(self.layers(self.embed(words)).mean(1))


def pairs(count):
    """Each query quotes the start of its passage."""
    passages = torch.randint(WORDS, (count, 24))
    return passages[:, :6].clone(), passages


def loss_fn(model, batch):
    queries, passages = map(model, batch)
    scores, own = 20 * queries @ passages.T, torch.arange(len(queries), device=queries.device)
    return F.cross_entropy(scores, own), {"accuracy": (scores.argmax(1) == own).float().mean()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="finish in a few seconds")
    parser.add_argument("--budget")
    args = parser.parse_args()
    count, budget = (256, "8MiB") if args.small and not torch.cuda.is_available() else (8192, "256MiB")

    torch.manual_seed(0)
    model = Encoder()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    budget = args.budget or budget
    with LeanTrainer(model, optimizer, loss_fn, budget=budget, mixed_precision="no") as trainer:
        results = [trainer.step(pairs(count)) for _ in range(4 if args.small else 20)]
        print(trainer.report())
    for name, result in (("At first", results[0]), ("At the end", results[-1])):
        print(f"{name}: loss {result.loss:.3f}, accuracy {result.outputs['accuracy']:.0%} among {count}")
    assert results[-1].loss < results[0].loss


if __name__ == "__main__":
    main()
