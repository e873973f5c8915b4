"""Time what LeanTrainer adds to a step on a CUDA device.

    python benchmarks/overhead.py

With room to spare, the trainer is compared with the plain loop. A loop that reads each loss waits for the
device after every step, and one that does not lets the host run ahead, so both are timed. In a tight budget,
a step is compared with the same plan without the checks that keep it exact.

The two take turns in one process: a step that waits on the host varies more between processes than the
difference that is looked for.
"""

import fcntl
import statistics
import tempfile
from unittest import mock

from speed import GIB, SUITES, device_lock, preload, timed  # isort: skip  # before torch

import torch
from fit_pairs import build
from forked import Job, run_forked

from leanstep import LeanTrainer
from leanstep.core import trees
from leanstep.reporting.explain import summary
from leanstep.runtime.snapshot import SnapshotScope
from leanstep.strategies.graphs.schedule import Graphed

ROOMY = [("resnet50", "no"), ("flow_log_prob", "no"), ("unet_dice", "no"), ("bert_base_padded", "bf16")]
SECONDS, RUN = 4, 10  # for each comparison, and the steps in a queue


def with_room(name, precision, lock):
    with device_lock(lock, fcntl.LOCK_SH):
        ours, theirs = (build(name, torch.device("cuda")) for _ in range(2))
        batch = trees.map_tensors(torch.Tensor.cuda, ours.batch)
        trainer = LeanTrainer(ours.model, ours.optimizer, ours.loss_fn, "16GiB", mixed_precision=precision)

        def plain():
            with torch.autocast("cuda", torch.bfloat16, enabled=precision == "bf16"):
                loss = theirs.loss_fn(theirs.model, batch)
            loss.backward()
            theirs.optimizer.step()
            theirs.optimizer.zero_grad()
            return loss

        def lean():
            return trainer.step(batch).loss

        for step in (lean, plain) * 4:
            timed(step)
    with device_lock(lock, fcntl.LOCK_EX):
        waiting, queued = take_turns(lean, plain, 1, SECONDS / 2), take_turns(lean, plain, RUN, SECONDS / 2)
        torch.cuda.empty_cache()
    return {
        "text": f"waiting {waiting}, queued {queued}  {summary(trainer._controller.record.decision.plan)}"
    }


def in_budget(cell, lock):
    with device_lock(lock, fcntl.LOCK_SH):
        work = build(cell.workload, torch.device("cuda"))
        work.model.cpu()
        torch.cuda.empty_cache()
        batch = trees.map_tensors(torch.Tensor.cuda, work.batch)
        budget = int(cell.gib * GIB)
        trainer = LeanTrainer(
            work.model, work.optimizer, work.loss_fn, budget, mixed_precision=cell.precision
        )
        controller = trainer._controller

        def checked():
            return trainer.step(batch).loss

        for _ in range(3):
            timed(checked)
        with mock.patch.object(controller, "_attempt", wraps=controller._attempt) as attempt:
            timed(checked)
        step = attempt.call_args.args[0].attempts.step

        def unchecked():
            with (
                mock.patch.object(getattr(step.schedule, "inner", step.schedule), "guard", None, create=True),
                mock.patch.object(Graphed, "_check", lambda *_: None),
                mock.patch.object(step.hooks, "_assumptions", []),
                mock.patch.object(SnapshotScope, "catch_up", lambda scope: None),
            ):
                return checked()

    with device_lock(lock, fcntl.LOCK_EX):
        text = take_turns(checked, unchecked, 1, SECONDS)
    return {"text": f"{text}  {summary(controller.record.decision.plan)}"}


def take_turns(first, second, steps, seconds):
    """The second's median time, and the first's over that, waiting for the device after so many steps."""
    times = []
    while len(times) < 3 or sum(map(sum, times)) < seconds:
        times.append(
            [timed(lambda step=step: [step() for _ in range(steps)][-1]) for step in (first, second)]
        )
    ratio = statistics.median(ours / theirs for ours, theirs in times)
    return f"{1000 * statistics.median(theirs for _, theirs in times) / steps:6.1f} ms x {ratio:.3f}"


if __name__ == "__main__":
    preload()
    with tempfile.NamedTemporaryFile() as file:
        jobs = [Job({"cell": cell[0]}, with_room, (*cell, file.name), 9, 300) for cell in ROOMY]
        jobs += [
            Job({"cell": f"{cell.workload} {cell.gib} GiB"}, in_budget, (cell, file.name), cell.gib + 1, 300)
            for cell in sorted(SUITES["tight"], key=lambda cell: cell.gib)
        ]
        for row in run_forked(jobs, processes=10, gib=74):
            print(f"{row['cell']:24}{row.get('text') or row.get('traceback') or row['error']}", flush=True)
