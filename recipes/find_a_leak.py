"""Find the lines that make a training loop's memory grow.

    python recipes/find_a_leak.py [--small] [--fixed]

The loop has three common leaks. The watcher names the line of each; with --fixed it finds none.
"""

import argparse

import torch
from torch import nn

import leanstep


def train(model, optimizer, batches, fixed):
    total, history = 0, []
    for x, y in batches:
        optimizer.zero_grad()
        logits = model(x)
        loss = nn.functional.cross_entropy(logits, y)
        loss.backward()
        optimizer.step()
        total += loss.detach() if fixed else loss  # leak 1: the total links every step's graph
        confidence = logits.softmax(-1)  # leak 2: kept below, with its graph
        history.append(confidence.max().item() if fixed else confidence)
    return total.item() / len(batches)


def evaluate(model, batches, fixed):
    model.eval()
    total = 0
    with torch.set_grad_enabled(not fixed):  # leak 3: eval() alone still records the graph
        for x, y in batches:
            total += nn.functional.cross_entropy(model(x), y)
    return total.item() / len(batches)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="finish in a second or two")
    parser.add_argument("--fixed", action="store_true", help="run the loop without its leaks")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rows, width, steps = (64, 128, 10) if options.small else (1024, 1024, 40)

    model = nn.Sequential(nn.Linear(64, width), nn.GELU(), nn.Linear(width, width)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    batches = [(torch.randn(rows, 64).to(device), torch.randint(width, (rows,)).to(device))] * steps
    with leanstep.watch() as watcher:
        train(model, optimizer, batches, options.fixed)
        evaluate(model, batches, options.fixed)
    print(watcher.report())


if __name__ == "__main__":
    main()
