"""Time leanstep beside hand-tuned loops on a CUDA device, each under the same real memory cap.

    python benchmarks/speed.py tight parity fits --out results

Processes set up side by side, and then each is timed with the device to itself. PEER_PACKAGES names a
folder that holds torchao and liger-kernel (pip install --no-deps --target).
"""

import argparse
import fcntl
import json
import math
import runpy
import signal
import statistics
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from forked import Job, run_forked  # isort: skip  # before torch

import torch
from speed_peers import Recipe
from torch.utils._pytree import tree_map_only

GIB = 2**30
WORKLOADS = Path(__file__).parent / "workloads"
TORCHAO = Recipe(offload="torchao", liger=True, checkpointed=1)


@dataclass(frozen=True)
class Cell:
    workload: str
    gib: float
    precision: str = "bf16"
    peer: Recipe | None = None
    options: dict = field(default_factory=dict)  # for LeanTrainer
    timed: bool = True


SUITES = {
    "tight": [
        Cell("gpt2_small", 4, peer=Recipe(micro_batch=1)),
        Cell("bert_base_padded", 4, peer=Recipe(micro_batch=8, checkpointed=1)),
        Cell("bert_huge_vocab", 5, peer=Recipe(offload="torchao")),
        Cell("llama_1b", 16, peer=TORCHAO),
        Cell("llama_1b", 12, peer=TORCHAO),
        Cell("llama_1b", 6, peer=Recipe(offload="fsdp2", liger=True, checkpointed=1)),
    ],
    "parity": [
        Cell("gpt2_small", 26, peer=Recipe()),
        Cell("gpt2_small", 8, peer=Recipe(micro_batch=4)),
        Cell("resnet50", 2, peer=Recipe(checkpointed=7 / 16)),
        Cell("llama_1b", 48, peer=Recipe()),
    ],
    "fits": [
        Cell("resnet50", 3.5, "no", timed=False),
        Cell("flow_log_prob", 1, "auto", timed=False),
        Cell("gpt2_small", 6, "auto", timed=False),
        Cell("bert_huge_vocab", 7, "auto", timed=False),
        Cell("llama_1b", 20, "auto", timed=False),
        Cell("unet_dice", 6, "auto", timed=False),
    ],
    "smallest": [
        Cell("llama_3b", 8),
        Cell("llama_1b", 3.5),
        Cell("gpt2_small", 2.5),
        Cell("graph_sparse_mm", 1, "auto"),
    ],
    "compile": [Cell("gpt2_small", 6, options={"compile": True})],
}


@contextmanager
def device_lock(path, kind):
    with open(path) as file:
        fcntl.flock(file, kind)
        yield


def measure(cell, peer, lock):
    """Ten steps: the first three warm up, and the median of the rest counts."""
    import leanstep
    from leanstep.reporting.explain import summary

    with device_lock(lock, fcntl.LOCK_SH):
        signal.alarm(60 if peer else 0)  # a peer that hangs would keep everyone waiting
        workload = runpy.run_path(str(WORKLOADS / f"{cell.workload}.py"))
        if peer:
            peer.before_building()
        torch.manual_seed(0)
        with torch.device("cuda"):  # much quicker than on the host
            model = workload["build_model"]().train()
        model.cpu()
        torch.cuda.empty_cache()
        cap = int(cell.gib * GIB)
        torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.get_device_properties(0).total_memory)
        batch = tree_map_only(
            torch.Tensor, torch.Tensor.cuda, workload["build_batch"](workload["BATCH_SIZE"])
        )
        if peer:
            torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
            step = peer.step_function(model, workload, batch, cell.precision)
        else:
            optimizer = workload["build_optimizer"](model)
            trainer = leanstep.LeanTrainer(
                model, optimizer, workload["loss_fn"], cap, mixed_precision=cell.precision, **cell.options
            )

            def step():
                return trainer.step(batch).loss

        first = [timed(step) for _ in range(3)]
        torch.cuda.reset_peak_memory_stats()
        signal.alarm(0)
    with device_lock(lock, fcntl.LOCK_EX if cell.timed else fcntl.LOCK_SH):
        retries = torch.cuda.memory_stats()["num_alloc_retries"]
        times = [timed(step) for _ in range(7)]
    row = {
        "ms": round(1000 * statistics.median(times), 1) if cell.timed else None,
        "start_s": round(first[0], 1),
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
        "cache_flushes": torch.cuda.memory_stats()["num_alloc_retries"] - retries,
    }
    if not peer:
        record = trainer._controller.record
        predicted = record.prediction()
        row |= {
            "plan": record.decision.plan.to_dict()["strategies"],
            "recipe": summary(record.decision.plan),
            "predicted": predicted.peak_allocated_bytes,
            # A replayed graph allocates nothing, so the counters of later steps miss its pool.
            "allocated": max(found.peak_allocated_bytes for found in record.measured),
            "predicted_ms": round(1000 * (predicted.step_seconds or 0), 1),
            "verification": vars(record.verification),
        }
    return row


def timed(step):
    torch.cuda.synchronize()
    start = time.perf_counter()
    loss = step()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    assert math.isfinite(loss.item())
    return seconds


def preload():
    """Import once, before forking."""
    import transformers

    import leanstep.trainer  # noqa: F401

    transformers.logging.set_verbosity_error()
    for name in ("BertForMaskedLM", "GPT2LMHeadModel", "LlamaForCausalLM"):
        getattr(transformers, name)


def run(cells, *, peers=True, processes=14, seconds=float("inf")):
    """Yield a row for each measurement as it ends."""
    preload()
    # A recipe that serves two budgets is timed once, under the smaller.
    tightest = {(cell.workload, cell.peer): cell for cell in sorted(cells, key=lambda cell: -cell.gib)}
    with tempfile.NamedTemporaryFile() as lock:
        jobs = [
            Job(
                {"workload": cell.workload, "gib": cell.gib, "who": "peer" if peer else "leanstep"}
                | ({"recipe": str(peer)} if peer else {}),
                measure,
                (cell, peer, lock.name),
                gib=(min(cell.gib, 10.5) if peer and peer.offload else cell.gib) + 0.7,
                seconds=300,
            )
            for cell in cells
            for peer in dict.fromkeys((None, cell.peer if peers else None))
            if peer is None or cell is tightest[cell.workload, peer]
        ]
        # What takes longest to set up starts first.
        jobs.sort(
            key=lambda job: (job.args[1] is not None, -job.gib if job.args[1] and job.args[1].liger else 0)
        )
        yield from run_forked(jobs, processes=processes, gib=74, seconds=seconds)


def line(row):
    head = f"{row['workload']:17}{row['gib']:5g} GiB {row['who']:9}"
    if "error" in row:
        return head + row["error"]
    text = f"{row['ms'] or '-':>7} ms {row['allocated'] / GIB:6.2f} GiB, started in {row['start_s']:4.0f} s"
    if "predicted" in row:
        text += f", predicted {row['predicted_ms']:.0f} ms and {row['predicted'] / row['allocated'] - 1:+.1%}"
    return f"{head}{text}  {row['recipe']}"


def draw(rows, path):
    import matplotlib.pyplot as plt

    rows = [row for row in rows if row.get("ms")]
    names = sorted({row["workload"] for row in rows})
    figure, axes = plt.subplots(1, len(names), figsize=(3.2 * len(names), 3.2), squeeze=False, layout="tight")
    for axis, name in zip(axes[0], names, strict=True):
        for who, style in (("leanstep", "o-"), ("peer", "s--")):
            points = sorted((r["gib"], r["ms"]) for r in rows if (r["workload"], r["who"]) == (name, who))
            axis.plot([gib for gib, _ in points], [ms for _, ms in points], style, label=who)
        axis.set(title=name, xlabel="budget, GiB", ylabel="step, ms", xlim=0, ylim=0)
    axes[0][0].legend()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--out", type=Path, help="a folder for speed.json and speed.png")
    options = parser.parse_args()
    cells, rows = [cell for suite in options.suites for cell in SUITES[suite]], []
    for row in run(cells, peers=not options.no_peers, seconds=options.seconds):
        rows.append(row)
        print(line(row), flush=True)
        if options.out:
            options.out.mkdir(parents=True, exist_ok=True)
            (options.out / "speed.json").write_text(json.dumps(rows, indent=1))
    times = {
        (row["workload"], row["recipe"] if row["who"] == "peer" else row["gib"]): row.get("ms")
        for row in rows
    }
    for suite in options.suites:
        ratios = []
        for cell in SUITES[suite]:
            ours, theirs = times.get((cell.workload, cell.gib)), times.get((cell.workload, str(cell.peer)))
            if ours and theirs:
                ratios.append(theirs / ours)
                print(f"{cell.workload} in {cell.gib:g} GiB: {ratios[-1]:.2f} times as fast")
        if ratios:
            print(f"{suite}: geometric mean {statistics.geometric_mean(ratios):.2f}")
    if options.out and any(times.values()):
        draw(rows, options.out / "speed.png")


if __name__ == "__main__":
    main()
