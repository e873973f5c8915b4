"""Plan for an H100 as if there were no GPU, then run each "fits" on one under that very cap.

python benchmarks/fit_pairs.py --out pairs.json
"""

import argparse
import json
import runpy
import statistics
from pathlib import Path

from leanstep.backends.backend import Backend

from forked import Job, run_forked  # isort: skip  # before torch

import torch
from speed import GIB, WORKLOADS, preload

from leanstep import Plan
from leanstep.backends.cards import find_card
from leanstep.core.options import Options
from leanstep.planner.budget import Limits
from leanstep.planner.measure import measure
from leanstep.planner.planner import Planner
from leanstep.reporting.explain import summary
from leanstep.runtime.workload import Workload
from leanstep.tracing.simulation import without_data

BUDGETS = {
    ("llama_1b", "bf16"): (10, 22),
    ("gpt2_small", "bf16"): (3, 5, 7, 10),
    ("gpt2_small", "no"): (4.5, 9),
    ("bert_base_padded", "bf16"): (2.5, 3.3, 6),
    ("bert_base_padded", "no"): (3, 5, 8),
    ("bert_huge_vocab", "no"): (4, 6.5, 9.2),
    ("resnet50", "no"): (2.2, 2.8, 4, 5, 5.8),
    ("resnet50", "bf16"): (1.4, 1.7, 2.4, 3.2),
    ("unet_dice", "no"): (7.5, 9, 11.2),
    ("unet_dice", "bf16"): (4, 5),
    ("flow_log_prob", "no"): (0.3, 0.6, 1.5, 2.5, 4.1),
    ("lstm_time_first", "no"): (2, 2.6, 3.5),
    ("lstm_time_first", "bf16"): (2.2, 3),
    ("graph_sparse_mm", "no"): (0.6, 0.8),
    ("graph_dense_backward", "no"): (7.1,),
}


def build(name, model_scope):
    file = runpy.run_path(str(WORKLOADS / f"{name}.py"))
    torch.manual_seed(0)
    with model_scope:
        model = file["build_model"]().train()
    return Workload(
        model, file["build_optimizer"](model), file["loss_fn"], file["build_batch"](file["BATCH_SIZE"])
    )


def plan_and_run(name, precision, gib):
    card, cap = find_card("h100"), int(gib * GIB)
    decision = Planner(build(name, without_data(card)), Backend(card), Options(precision)).decide(
        Limits(cap), {}
    )
    assert not torch.cuda.is_initialized()
    row = {"fits": decision.fits, "plan": summary(decision.plan), "need": decision.need}
    if decision.fits:
        workload = build(name, torch.device("cuda"))
        workload.model.cpu()
        torch.cuda.empty_cache()
        found = measure(workload, Plan.load(decision.plan), torch.device("cuda", 0), cap=cap, steps=3)
        row |= {
            "allocated": found.peak_allocated_bytes,
            "waste": (decision.need - found.peak_allocated_bytes) / cap,
        }
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--seconds", type=float, default=float("inf"))
    options = parser.parse_args()
    preload()
    jobs = [
        Job(
            {"workload": name, "precision": precision, "gib": gib},
            plan_and_run,
            (name, precision, gib),
            gib + 0.7,
            150,
        )
        for (name, precision), budgets in BUDGETS.items()
        for gib in budgets
    ]
    rows = list(run_forked(jobs, processes=12, gib=72, seconds=options.seconds))
    for row in rows:
        outcome = row.get("error") or (f"ran, {row['waste']:.1%} unused" if row["fits"] else "does not fit")
        print(f"{row['workload']:21}{row['precision']:5}{row['gib']:5g} GiB  {outcome}")
    ran, failed = [row for row in rows if "waste" in row], [row for row in rows if "error" in row]
    print(f"{len(ran)} ran, {len(failed)} failed; margin {statistics.median(r['waste'] for r in ran):.1%}")
    if options.out:
        options.out.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
