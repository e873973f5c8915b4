"""Train a residual network within a budget, with accuracy, a schedule and averaged weights.

    python recipes/image_classification.py [--small] [--budget SIZE]

BatchNorm couples the rows of a batch, so the trainer leaves the batch whole and recomputes blocks.
The images are made up: stripes that run one of two ways, under noise.
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from leanstep import EMA, Callback, LeanTrainer


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
        self.second = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width))

    def forward(self, x):
        return torch.relu(x + self.second(self.first(x)))


class Accuracy(Callback):
    def __init__(self):
        self.right = self.seen = 0

    def on_validation_batch(self, trainer, batch, logits):
        self.right += (logits.argmax(1).cpu() == batch[1].cpu()).sum().item()
        self.seen += len(logits)

    def on_epoch(self, trainer, metrics):
        metrics["accuracy"] = self.right / self.seen
        self.right = self.seen = 0


def stripes(count, side):
    labels, wave = torch.randint(2, (count,)), torch.arange(side).mul(1.5).sin().expand(side, side)
    return TensorDataset(
        torch.stack([wave, wave.T])[labels, None] + torch.randn(count, 3, side, side), labels
    )


def loss_fn(model, batch):
    images, labels = batch
    logits = model(images)
    return nn.functional.cross_entropy(logits, labels), logits


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="finish in a few seconds")
    parser.add_argument("--budget")
    args = parser.parse_args()
    side, width, budget = (12, 8, "2600KiB") if args.small else (32, 32, "72MiB")

    torch.manual_seed(0)
    blocks = [Block(width) for _ in range(6)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 2)]
    model = nn.Sequential(nn.Conv2d(3, width, 3, padding=1), *blocks, *head)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    ema = EMA(0.9)

    budget = args.budget or ("auto" if torch.cuda.is_available() else budget)
    with LeanTrainer(model, optimizer, loss_fn, budget=budget, mixed_precision="no") as trainer:
        result = trainer.fit(
            DataLoader(stripes(256, side), batch_size=32, shuffle=True),
            epochs=3,
            validation=DataLoader(stripes(64, side), batch_size=32),
            epoch_scheduler=torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5),
            callbacks=[Accuracy(), ema],
        )
        print(trainer.report())
    ema.copy_to(model)  # the weights to keep
    print(f"Accuracy: {result.epochs[-1]['accuracy']:.0%}")
    assert result.epochs[-1]["accuracy"] > 0.8


if __name__ == "__main__":
    main()
