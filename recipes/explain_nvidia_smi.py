"""Show why nvidia-smi and torch give different figures, and what "deleting everything" gives back.

    python recipes/explain_nvidia_smi.py [--small]

Without a GPU there is no card to explain, and it shows the tensors' share alone.
"""

import argparse

import torch
from torch import nn

import leanstep
from leanstep.units import format_size

PARTS = ("live_tensor", "fragmented", "cached", "context", "other_process", "driver", "unexplained", "used")


def figures(report):
    if report.card is None:
        return {"live_tensor": sum(report.held_by_category.values())}
    return {part: getattr(report.card, f"{part}_bytes") for part in PARTS}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="finish in a second or two")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    width = 256 if parser.parse_args().small else 4096 if device == "cuda" else 1024

    moments = {}
    with leanstep.watch() as watcher:
        model = nn.Sequential(*(nn.Linear(width, width, device=device) for _ in range(8)))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(width, width, device=device)).square().mean().backward()
            optimizer.step()
        print(watcher.report())
        moments["training"] = figures(watcher.report())
        del model
        moments["del model"] = figures(watcher.report())  # the optimizer still holds the weights
        del optimizer
        moments["del optimizer"] = figures(watcher.report())  # freed, but torch keeps it for reuse
        torch.cuda.empty_cache()
        moments["empty_cache()"] = figures(watcher.report())  # the context stays until the process ends

    print("\n" + "after".ljust(16) + "".join(moment.rjust(15) for moment in moments))
    for part in moments["training"]:
        cells = ("unknown" if sizes[part] is None else format_size(sizes[part]) for sizes in moments.values())
        print(part.replace("_", " ").ljust(16) + "".join(cell.rjust(15) for cell in cells))


if __name__ == "__main__":
    main()
