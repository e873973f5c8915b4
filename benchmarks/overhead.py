"""With a roomy budget, time LeanTrainer against the plain loop on a CUDA device.

    python benchmarks/overhead.py

The two take turns in one process: a step that waits on the host varies more between processes than
the difference that is looked for.
"""

import statistics

from speed import timed  # isort: skip  # before torch

import torch
from fit_pairs import build

from leanstep import LeanTrainer, trees

CELLS = [("resnet50", "no"), ("flow_log_prob", "no"), ("unet_dice", "no"), ("bert_base_padded", "bf16")]
TURNS = 25


def compare(name, precision):
    ours, theirs = (build(name, torch.device("cuda")) for _ in range(2))
    batch = trees.map_tensors(torch.Tensor.cuda, ours.batch)
    trainer = LeanTrainer(ours.model, ours.optimizer, ours.loss_fn, mixed_precision=precision)

    def plain():
        with torch.autocast("cuda", torch.bfloat16, enabled=precision == "bf16"):
            loss = theirs.loss_fn(theirs.model, batch)
        loss.backward()
        theirs.optimizer.step()
        theirs.optimizer.zero_grad()
        return loss

    turns = [(timed(lambda: trainer.step(batch).loss), timed(plain)) for _ in range(4 + TURNS)][4:]
    lean, base = (1000 * statistics.median(times) for times in zip(*turns, strict=True))
    print(f"{name:17} plain {base:6.1f} ms, leanstep {lean:6.1f} ms: {lean / base:.3f}", flush=True)


if __name__ == "__main__":
    for cell in CELLS:
        compare(*cell)
