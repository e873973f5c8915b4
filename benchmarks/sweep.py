"""Time a grid of plans that fit beside the planner's choice, and beside their predicted times.

python benchmarks/sweep.py --out sweep.json
"""

import argparse
import fcntl
import json
import statistics
import tempfile
from pathlib import Path

from forked import Job, run_forked  # isort: skip  # before torch

import torch
from fit_pairs import build
from speed import GIB, device_lock, preload, timed

from leanstep.backends.present import detect
from leanstep.backends.select import backend_for
from leanstep.core.options import Options
from leanstep.planner.budget import Limits
from leanstep.planner.planner import Planner
from leanstep.reporting.explain import summary, timed_footprint
from leanstep.runtime.attempt import Attempts
from leanstep.strategies.base import Declined
from leanstep.strategies.build import build_step

CELLS = [("gpt2_small", "bf16", 6), ("bert_base_padded", "bf16", 4), ("flow_log_prob", "no", 1)]


def grid(planner, limits):
    """For each number of micro-batches and each family of blocks, the least recomputation that fits."""
    start = planner.base.using("lean_update", {"fused": True})
    if not isinstance(offer := planner.offer("sliced_loss"), Declined):
        start = start.using("sliced_loss", offer[0][0])
    for pieces in (1, 2, 3, 4, 6, 8):
        cut = start.using("gradient_accumulation", {"pieces": pieces} if pieces > 1 else None)
        if planner.fits(planner.predictor.outcome(cut), limits.room):
            yield cut
            continue
        for family in planner.offer("activation_checkpointing")[1:]:
            plans = [
                cut.using("activation_checkpointing", family[len(family) * i // 4 - 1]) for i in (1, 2, 3, 4)
            ]
            yield next((p for p in plans if planner.fits(planner.predictor.outcome(p), limits.room)), None)


def sweep(name, precision, gib, lock):
    where, limits = torch.device("cuda", 0), Limits(int(gib * GIB))
    with device_lock(lock, fcntl.LOCK_SH):
        workload, device = build(name, where), backend_for(detect(where), where)
        planner = Planner(workload, device, Options(precision))
        chosen = planner.decide(limits, {}).plan
        plans = [chosen, *(plan.using("expandable_segments", {}) for plan in grid(planner, limits) if plan)]
        traces = [planner.predictor.outcome(plan.using("expandable_segments", None)).trace for plan in plans]
    rows = []
    with device_lock(lock, fcntl.LOCK_EX), device.capped(limits.budget):
        batch = device.place(workload.batch)
        for plan, trace in zip(plans, traces, strict=True):
            step = build_step(workload, plan, planner.predictor.analysis, device)
            device.drop_graphs()
            step.hooks.arrange()
            run = Attempts(step, planner.predictor.analysis.step_effects).run
            try:
                times = [timed(lambda run=run: run(batch).loss) for _ in range(5)]
            except torch.OutOfMemoryError:
                continue
            predicted = timed_footprint(trace, device.hardware, "predicted", limits.budget).step_seconds
            rows.append(
                {
                    "plan": summary(plan),
                    "ms": 1000 * statistics.median(times[2:]),
                    "predicted": 1000 * predicted,
                }
            )
    return {"rows": rows}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    preload()
    with tempfile.NamedTemporaryFile() as lock:
        jobs = [Job({"workload": c[0], "gib": c[2]}, sweep, (*c, lock.name), seconds=200) for c in CELLS]
        results = list(run_forked(jobs, processes=len(jobs)))
    errors = []
    for result in results:
        rows = result.get("rows", [])
        for row in rows:
            errors.append(abs(row["predicted"] / row["ms"] - 1))
            print(f"  {row['ms']:6.1f} ms, predicted {row['predicted']:6.1f}  {row['plan']}")
        verdict = (
            result.get("error") or f"{rows[0]['ms'] / min(row['ms'] for row in rows):.2f} times the best"
        )
        print(f"{result['workload']} in {result['gib']} GiB: {verdict}")
    print(f"median error of the predicted time: {statistics.median(errors):.0%}")
    if options.out:
        options.out.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
