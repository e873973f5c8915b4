"""The same training twice: with a hand-written loop, then with LeanTrainer in half the memory.

python recipes/replace_a_loop.py [--small]
"""

import argparse

import torch
from torch import nn

import leanstep
from leanstep import LeanTrainer
from leanstep.units import format_size

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def set_up(width):
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in "abc"
    ]
    model = nn.Sequential(*blocks, nn.Linear(width, 10))
    return model, torch.optim.AdamW(model.parameters(), lr=1e-3)


def before(model, optimizer, loader):
    model.to(DEVICE)
    for x, y in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        yield loss.item()


def loss_fn(model, batch):
    x, y = batch
    return nn.functional.cross_entropy(model(x), y)


def after(model, optimizer, loader, budget):
    with LeanTrainer(
        model, optimizer, loss_fn, budget=budget, mixed_precision="no", max_grad_norm=1.0
    ) as trainer:
        for batch in loader:
            yield trainer.step(batch).loss.item()
        print(trainer.report())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="finish in a few seconds")
    width = 32 if parser.parse_args().small and DEVICE == "cpu" else 256
    rows = width**2 if DEVICE == "cuda" else 32 * width
    loader = [(x, x[:, :10].argmax(1)) for x in (torch.randn(rows, width) for _ in range(4))]

    with leanstep.watch() as watcher:
        plain = list(before(*set_up(width), loader))
    peak = watcher.report().peak.peak_allocated_bytes
    lean = list(after(*set_up(width), loader, budget=peak // 2))

    print(f"\nThe hand-written loop peaked at {format_size(peak)}.\n  before     after")
    for pair in zip(plain, lean, strict=True):
        print("{:.6f}  {:.6f}".format(*pair))
    torch.testing.assert_close(lean, plain, rtol=1e-4, atol=0)


if __name__ == "__main__":
    main()
