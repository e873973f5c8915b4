"""A small training job with dropout, BatchNorm and a shuffling loader."""

import random

import numpy
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from leanstep import LeanTrainer


class Augmented(Dataset):
    def __init__(self, rows=22, noise=0.1):
        generator = torch.Generator().manual_seed(1)
        self.x, self.y = (
            torch.randn(rows, 6, generator=generator),
            torch.randint(3, (rows,), generator=generator),
        )
        self.noise = noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        if not self.noise:
            return self.x[row], self.y[row]
        return self.x[row] + self.noise * (torch.randn(6) + random.random() + numpy.random.rand()), self.y[
            row
        ]


def loss_fn(model, batch):
    logits = model(batch[0])
    return nn.functional.cross_entropy(logits, batch[1]), logits


def build(seed=0):
    torch.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed)
    model = nn.Sequential(nn.Linear(6, 16, bias=False), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 3))
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def new_trainer(seed=0, device="cpu", **options):
    return LeanTrainer(*build(seed), loss_fn, budget="1GiB", device=device, **options)


def shuffled(noise=0.1, **options):
    """Six batches, the last one short."""
    return DataLoader(Augmented(noise=noise), batch_size=4, shuffle=True, **options)


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
