"""A tiny model, loss and data, with places for twists to attach to."""

import random
from contextlib import ExitStack

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HIDDEN, CLASSES = 6, 24, 4
DTYPE = torch.float64  # so that a small fault stands out from rounding


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN, dtype=DTYPE), nn.Linear(HIDDEN, WIDTH, dtype=DTYPE)
        self.twists = []

    def forward(self, x):
        hidden = self.up(x)
        for twist in self.twists:
            hidden = twist(self, hidden)
        return x + self.down(hidden.tanh())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, CLASSES, dtype=DTYPE)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def call(model, x):
    return model(x)


def mean(losses, mask):
    return losses.mean()


class Loss:
    def __init__(self):
        self.call, self.reduce = call, mean
        self.on_rows, self.terms = [], []

    def __call__(self, model, batch):
        x, labels, mask = batch
        scores = self.call(model, x)
        losses = F.cross_entropy(scores, labels, reduction="none")
        for twist in self.on_rows:
            losses = twist(losses, scores, mask)
        loss = self.reduce(losses, mask)
        for term in self.terms:
            loss = term(loss, model, scores, batch)
        return loss


class Program:
    """Built twice from one seed: once for the plain loop, and once for leanstep."""

    def __init__(self, choices: random.Random, rows: int):
        self.choices, self.rows = choices, rows
        self.model, self.loss = Model(), Loss()
        self.block = choices.choice(list(self.model.blocks))
        self.optimizer = None
        self.before = []  # called with the step's number, ahead of it
        self.observers = []  # each returns numbers that must equal the plain loop's
        self.on_batch = []
        self.undo = ExitStack()

    def batch(self, step):
        """Sorted labels and a mask that thins out, so that the parts of a batch differ."""
        labels = torch.randint(CLASSES, (self.rows,)).sort().values
        x = torch.randn(self.rows, WIDTH, dtype=DTYPE) + labels[:, None] / 2
        batch = x, labels, torch.ones(self.rows, dtype=DTYPE)
        for change in self.on_batch:
            batch = change(step, *batch)
        return batch

    def at(self, start, action):
        self.before.append(lambda step: step == start and action())
