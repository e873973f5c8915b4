"""Train a U-Net with a Dice loss, in three quarters of the plain loop's memory.

    python recipes/segmentation.py [--small]

A Dice loss over the whole batch is no mean of its rows, so micro-batches would change the result.
The report says so, and the trainer recomputes blocks instead. The images are made-up discs.
"""

import argparse

import torch
from torch import nn

import leanstep
from leanstep import LeanTrainer


def convolutions(inputs, outputs):
    layers = []
    for width in (inputs, outputs, outputs):
        layers += [nn.Conv2d(width, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.down, self.bottom = convolutions(1, width), convolutions(width, 2 * width)
        self.grow, self.up = nn.ConvTranspose2d(2 * width, width, 2, 2), convolutions(2 * width, width)
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, x):
        skip = self.down(x)
        x = self.grow(self.bottom(nn.functional.max_pool2d(skip, 2)))
        return self.head(self.up(torch.cat([skip, x], dim=1)))


def discs(side, rows=8):
    """An endless stream of batches."""
    grid = torch.linspace(0, 1, side)
    while True:
        x, y = torch.rand(2, rows, 1, 1, 1)
        masks = ((grid - x) ** 2 + (grid[:, None] - y) ** 2 < 0.1).float()
        yield masks + 0.5 * torch.randn_like(masks), masks


def dice_loss(model, batch):
    images, masks = batch
    found = model(images).sigmoid()
    return 1 - 2 * (found * masks).sum() / (found.sum() + masks.sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="finish in a few seconds")
    side, width = (32, 8) if parser.parse_args().small and not torch.cuda.is_available() else (128, 32)

    torch.manual_seed(0)
    model, batches = UNet(width), discs(side)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    plain = leanstep.plan(model, optimizer, dice_loss, next(batches)).baseline

    budget = plain.peak_reserved_bytes * 3 // 4
    with LeanTrainer(model, optimizer, dice_loss, budget=budget, mixed_precision="no") as trainer:
        losses = trainer.fit(batches, steps=15).losses
        print(trainer.report())
    print(f"Dice score: {1 - losses[0]:.2f} at first, {1 - losses[-1]:.2f} at the end")
    assert losses[-1] < losses[0]


if __name__ == "__main__":
    main()
