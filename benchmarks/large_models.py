"""Llama-3.1-8B and its like, with random bf16 weights, on a CUDA device under a real cap.

    python benchmarks/large_models.py lora lora:compiled lora:liger full_clipped

A cell is JOB[:WHO[:MODEL]]. The peers need their own packages: liger-kernel, torchao, unsloth.
"""

import argparse
import fcntl
import json
import statistics
import tempfile
from dataclasses import dataclass

from forked import Job, run_forked  # isort: skip  # before torch

import large_peers
import torch
from frontier import clear
from speed import GIB, device_lock, timed


@dataclass(frozen=True)
class Task:
    gib: int
    rows: int
    length: int
    weights: str = "lora"  # or "qlora", or "all"
    clip: float | None = None
    steps: int = 3  # that are timed


JOBS = {
    "lora": Task(24, 4, 2048),
    "lora_32k": Task(24, 1, 32_768, steps=1),
    "qlora": Task(8, 4, 2048, "qlora"),
    "lora_8gib": Task(8, 4, 2048),
    "lora_128k": Task(24, 1, 131_072, steps=0),
    "full": Task(24, 4, 2048, "all", steps=2),
    "full_clipped": Task(24, 4, 2048, "all", clip=1.0, steps=2),
}


def with_leanstep(task, model, batch, *, compiled):
    import leanstep
    from leanstep.reporting.explain import summary

    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)
    options = {"mixed_precision": "bf16", "max_grad_norm": task.clip, "compile": compiled}
    trainer = leanstep.LeanTrainer(model, optimizer, budget=task.gib * GIB, **options)

    def facts():
        record = trainer._controller.record
        predicted = record.prediction()
        return {
            "recipe": summary(record.decision.plan),
            "predicted_ms": round(1000 * predicted.step_seconds),
            "predicted": predicted.peak_allocated_bytes,
            "allocated": max(found.peak_allocated_bytes for found in record.measured),
            "verification": f"{record.verification.status}: {record.verification.detail}",
        }

    return lambda: trainer.step(batch).loss, facts


def measure(job, who, name, lock):
    task, losses = JOBS[job], []
    with device_lock(lock, fcntl.LOCK_SH):
        ids = torch.randint(4, 32_000, (task.rows, task.length), device="cuda")
        batch = {"input_ids": ids, "labels": ids}
        if who in ("leanstep", "compiled"):
            model = large_peers.build(name, task.weights)
            if torch.cuda.memory_allocated() > task.gib * GIB:
                model.cpu()
            clear()
            large_peers.cap(task.gib)
            run, facts = with_leanstep(task, model, batch, compiled=who == "compiled")
        else:
            run, facts = getattr(large_peers, who)(name, task, batch), dict

        def step():
            losses.append(run())
            return losses[-1]

        first = [timed(step) for _ in range(min(task.steps + 1, 3))]
    with device_lock(lock, fcntl.LOCK_EX):
        times = [timed(step) for _ in range(task.steps)]
    return {
        "ms": round(1000 * statistics.median(times)) if times else None,
        "first_s": [round(seconds, 1) for seconds in first],
        "reserved": torch.cuda.memory_reserved(),
        "losses": [round(losses[0].item(), 3), round(losses[-1].item(), 3)],
    } | facts()


def jobs(cells, lock):
    for cell in cells:
        job, who, name = [*cell.split(":"), *["leanstep", "llama"][cell.count(":") :]]
        label = {"job": job, "who": who, "model": name}
        yield Job(label, measure, (job, who, name, lock), gib=max(JOBS[job].gib, 16) + 1, seconds=400)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cells", nargs="+", help=f"jobs: {', '.join(JOBS)}")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    options = parser.parse_args()
    with tempfile.NamedTemporaryFile() as lock:
        for row in run_forked(jobs(options.cells, lock.name), processes=6, gib=78, seconds=options.seconds):
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
