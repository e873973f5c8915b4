"""With a roomy budget, time LeanTrainer against the plain loop on a CUDA device.

    python benchmarks/overhead.py

The two take turns in one process: a step that waits on the host varies more between processes than
the difference that is looked for. A loop that reads each loss waits for the device after every step, and
one that does not lets the host run ahead, so both are timed.
"""

import statistics

from speed import timed  # isort: skip  # before torch

import torch
from fit_pairs import build

from leanstep import LeanTrainer
from leanstep.core import trees

CELLS = [("resnet50", "no"), ("flow_log_prob", "no"), ("unet_dice", "no"), ("bert_base_padded", "bf16")]
TURNS, RUN = 25, 10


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

    def lean():
        return trainer.step(batch).loss

    take_turns(lean, plain, 4, 1)
    for label, turns, steps in (("waiting", TURNS, 1), ("queued", 3, RUN)):
        with_trainer, without = take_turns(lean, plain, turns, steps)
        print(
            f"{name:17}{label:8} plain {without:6.1f} ms, leanstep {with_trainer / without:.3f}", flush=True
        )


def take_turns(first, second, turns, steps):
    """The median milliseconds a step of each, waiting for the device after so many steps."""

    def seconds(step):
        return timed(lambda: [step() for _ in range(steps)][-1]) / steps

    times = [(seconds(first), seconds(second)) for _ in range(turns)]
    return [1000 * statistics.median(column) for column in zip(*times, strict=True)]


if __name__ == "__main__":
    for cell in CELLS:
        compare(*cell)
