"""Step time over the plain loop's, in a share of its peak, on a CUDA device under a real cap.

    python benchmarks/frontier.py tuned set_aside --shares 0.5 0.3 0.15 --who leanstep by_hand

All run in bf16 autocast with AdamW. `by_hand` is the faster of the fewest micro-batches that fit with and
without checkpointing, and `compile_budget` is `torch.compile` with its memory budget and the same search.
"""

import argparse
import fcntl
import gc
import json
import runpy
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

from forked import Job, run_forked  # isort: skip  # before torch

import set_aside
import torch
from speed import WORKLOADS, device_lock, timed
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

GROUPS = {
    "tuned": ["convnext_tiny", "swin_tiny", "t5_small", "vit_base", "two_tower"],
    "earlier": ["gpt2_small", "bert_base_padded", "resnet50"],
    "set_aside": list(set_aside.SET_ASIDE),
}
COUPLED = {"two_tower", "resnet50"}  # micro-batches would change their result
WHO = ["leanstep", "compiled", "by_hand", "compile_budget"]


def load(name):
    return (
        set_aside.contents(name) if name in set_aside.SET_ASIDE else runpy.run_path(f"{WORKLOADS / name}.py")
    )


def build(workload, dropout):
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = workload["build_model"]().train(dropout)
    for module in model.modules():
        if "BatchNorm" in type(module).__name__:
            module.train()
    return model, tree_map_only(
        torch.Tensor, torch.Tensor.cuda, workload["build_batch"](workload["BATCH_SIZE"])
    )


def own_loop(workload, model, batch, count=1):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    parts = [
        tree_map_only(torch.Tensor, lambda t, i=i: t.tensor_split(count)[i], batch) for i in range(count)
    ]

    def step():
        for part in parts:
            with torch.autocast("cuda", torch.bfloat16):
                loss = workload["loss_fn"](model, part)
            (loss / count).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def clear():
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()


def fewest_micro_batches(name, workload, model, batch):
    for count in [1] if name in COUPLED else range(1, min(workload["BATCH_SIZE"], 32) + 1):
        try:
            step = own_loop(workload, model, batch, count)
            step(), step()
            return step, {"recipe": f"{count} micro-batches"}
        except torch.OutOfMemoryError:
            step = None
        model.zero_grad()
        clear()
    raise torch.OutOfMemoryError("no number of micro-batches fits")


def repeated_blocks(model):
    """The innermost entries of the model's lists that hold a norm and a layer of their own."""
    lists = (
        module for module in model.modules() if isinstance(module, torch.nn.ModuleList | torch.nn.Sequential)
    )
    blocks = [child for parent in lists for child in parent if not isinstance(child, torch.nn.ModuleList)]
    blocks = [block for block in blocks if len(list(block.parameters())) > 4]
    return [block for block in blocks if not any(other in blocks for other in list(block.modules())[1:])]


def prepare(name, who, cap, dropout):
    workload = load(name)
    model, batch = build(workload, dropout)
    if who == "plain":
        return own_loop(workload, model, batch), dict
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.get_device_properties(0).total_memory)
    if who in ("leanstep", "compiled"):
        return with_leanstep(workload, model, batch, cap, compile=who == "compiled")
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    for block in repeated_blocks(model):
        if who == "checkpointed":
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        elif who == "compile_budget":
            torch._functorch.config.activation_memory_budget = 0.3
            block.compile()
    step, facts = fewest_micro_batches(name, workload, model, batch)
    return step, lambda: facts


def with_leanstep(workload, model, batch, cap, **options):
    import leanstep
    from leanstep.reporting.explain import summary

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    trainer = leanstep.LeanTrainer(
        model, optimizer, workload["loss_fn"], cap, mixed_precision="bf16", **options
    )

    def facts():
        record = trainer._controller.record
        predicted = record.prediction()
        return {
            "recipe": summary(record.decision.plan),
            "predicted_ms": round(1000 * predicted.step_seconds, 1),
            "predicted": predicted.peak_allocated_bytes,
            "allocated": max(found.peak_allocated_bytes for found in record.measured),
        }

    return lambda: trainer.step(batch).loss, facts


def measure(name, who, cap, dropout, lock):
    with device_lock(lock, fcntl.LOCK_SH):
        step, facts = prepare(name, who, cap, dropout)
        first = [timed(step) for _ in range(4)]
    with device_lock(lock, fcntl.LOCK_EX):
        times = [timed(step) for _ in range(7)]
    row = {"ms": round(1000 * statistics.median(times), 1), "first_s": [round(t, 1) for t in first[:2]]}
    return row | {"cap": cap, "allocated": torch.cuda.max_memory_allocated()} | facts()


def cells(names, shares, contenders, dropout):
    contenders = [*contenders, *["checkpointed"] * ("by_hand" in contenders)]
    return [(name, who, share, dropout) for name in names for share in shares for who in contenders]


def run(wanted, *, seconds=float("inf"), processes=15):
    """The plain loops come first, since their peaks set the caps."""
    import transformers

    import leanstep.trainer  # noqa: F401  # once, before forking

    transformers.logging.set_verbosity_error()
    for name in {cell[0] for cell in wanted}:
        load(name)

    def job(name, who, share, dropout, cap):
        label = {"workload": name, "who": who, "share": share, "dropout": dropout}
        return Job(
            label,
            measure,
            (name, who, cap, dropout, lock.name),
            gib=cap / 2**30 + 0.8 if cap else 8,
            seconds=300,
        )

    with tempfile.NamedTemporaryFile() as lock:
        peaks, start = {}, time.monotonic()
        plain = [
            job(name, "plain", 1, dropout, 0) for name, dropout in dict.fromkeys((c[0], c[3]) for c in wanted)
        ]
        for row in run_forked(plain, processes=processes, seconds=seconds):
            peaks[row["workload"], row["dropout"]] = row.get("allocated")
            yield row
        jobs = [job(*cell, int(cell[2] * peak)) for cell in wanted if (peak := peaks[cell[0], cell[3]])]
        yield from run_forked(jobs, processes=processes, gib=76, seconds=seconds - (time.monotonic() - start))


def summarise(rows):
    """The geometric mean of each contender's ratio, over the workloads that it fits."""
    plain = {(r["workload"], r["dropout"]): r["ms"] for r in rows if r["who"] == "plain" and "ms" in r}
    ratios = {}
    for row in rows:
        if "ms" in row and row["who"] != "plain" and (base := plain.get((row["workload"], row["dropout"]))):
            found = ratios.setdefault(
                (row["share"], row["who"].replace("checkpointed", "by_hand"), row["dropout"]), {}
            )
            found[row["workload"]] = min(found.get(row["workload"], float("inf")), row["ms"] / base)
    for (share, who, dropout), found in sorted(ratios.items()):
        each = ", ".join(f"{name} {ratio:.2f}" for name, ratio in found.items())
        mean = statistics.geometric_mean(found.values())
        print(f"{share:.0%} {who}{' with dropout' * dropout}: {mean:.2f} ({each})")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+", help=f"names, or groups: {', '.join(GROUPS)}")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.5, 0.3, 0.15])
    parser.add_argument("--who", nargs="+", choices=WHO, default=WHO)
    parser.add_argument("--dropout", action="store_true")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--out", type=Path, help="a file for the rows")
    options = parser.parse_args()
    names, rows = [name for word in options.workloads for name in GROUPS.get(word, [word])], []
    for row in run(cells(names, options.shares, options.who, options.dropout), seconds=options.seconds):
        rows.append(row)
        print(json.dumps(row), flush=True)
    summarise(rows)
    if options.out:
        options.out.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
