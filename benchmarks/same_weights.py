"""Hold each way of training a large model against the plain loop's weights, on a 1 B Llama on a CUDA device.

    python benchmarks/same_weights.py

The budgets make the planner choose what it does for an 8 B model. The distance is that between the two
runs' changes of the weights, over the plain loop's change. Rounding to bf16 alone gives some, so the plain
loop is also held against itself with its rows in two halves, or with another attention kernel for one row.
"""

import copy
import json
import sys
from contextlib import nullcontext

from forked import Job, run_forked  # isort: skip  # before torch

import large_peers
import torch
from frontier import clear
from speed import GIB, preload
from torch.nn.attention import SDPBackend, sdpa_kernel

STEPS, SAMPLED = 3, 100_000
# The weights, the rows and their length, the budget in GiB, and the trainer's options.
PATHS = {
    "lora": ("lora", 4, 1024, 4.5, {}),
    "lora_compiled": ("lora", 4, 1024, 4.5, {"compile": True}),
    "lora_long": ("lora", 1, 8192, 3.6, {}),
    "lora_streamed": ("lora", 4, 1024, 1.75, {}),
    "qlora": ("qlora", 4, 1024, 2, {}),
    "full": ("all", 4, 1024, 3.75, {}),
    "full_clipped": ("all", 4, 1024, 3.75, {"max_grad_norm": 1.0}),
    "experts": ("all", 8, 1024, None, {}),  # in half its plain peak
}


def sample(model):
    trained = [p.detach().flatten() for p in model.parameters() if p.requires_grad]
    return torch.cat([p[:: max(1, len(p) // SAMPLED)].float().cpu() for p in trained])


def optimizer_of(model):
    """With this epsilon, an update follows the size of its gradient, and not only its sign."""
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3, eps=1e-4)


def plain(model, ids, clip, *, reordered=False):
    optimizer, losses = optimizer_of(model), []
    parts = ids.chunk(2 if reordered else 1)
    for _ in range(STEPS):
        losses.append(0.0)
        for part in parts:
            kernel = sdpa_kernel(SDPBackend.FLASH_ATTENTION) if reordered else nullcontext()
            with kernel, torch.autocast("cuda", torch.bfloat16):
                loss = model(input_ids=part, labels=part).loss / len(parts)
            loss.backward()
            losses[-1] += loss.item()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
    return sample(model), losses


def measure(path):
    import leanstep
    from leanstep.reporting.explain import summary

    weights, rows, length, gib, options = PATHS[path]
    model = large_peers.build("llama_1b" if gib else "experts", weights).cpu()
    ids, start = torch.randint(4, 32_000, (rows, length), device="cuda"), sample(model)
    clip = options.get("max_grad_norm")
    truth, losses = plain(copy.deepcopy(model).cuda(), ids, clip)
    peak = torch.cuda.max_memory_allocated()
    control, _ = plain(copy.deepcopy(model).cuda(), ids, clip, reordered=True)
    clear()
    large_peers.cap(gib := gib or peak / 2 / GIB)
    trainer = leanstep.LeanTrainer(
        model, optimizer_of(model), budget=int(gib * GIB), mixed_precision="bf16", **options
    )
    ours = [trainer.step({"input_ids": ids, "labels": ids}).loss.item() for _ in range(STEPS)]
    torch.cuda.synchronize()
    distances = [float((found - truth).norm() / (truth - start).norm()) for found in (sample(model), control)]
    return {
        "distance": round(distances[0], 4),
        "of_rounding": round(distances[1], 4),
        "losses": [[round(loss, 3) for loss in run] for run in (losses, ours)],
        "gib": [round(peak / GIB, 2), round(gib, 2)],
        "recipe": summary(trainer._controller.record.decision.plan),
    }


if __name__ == "__main__":
    preload()
    jobs = [Job({"path": path}, measure, (path,), gib=18, seconds=240) for path in sys.argv[1:] or PATHS]
    for row in run_forked(jobs, processes=len(jobs)):
        print(json.dumps(row), flush=True)
