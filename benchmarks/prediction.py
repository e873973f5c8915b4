"""How close, and how fast, predictions are. Needs no GPU: the truth is in benchmarks/recordings/.

python -m benchmarks.prediction accuracy       # predicted against measured peaks
python -m benchmarks.prediction budgets FILE   # the tightest budgets said to fit, for benchmarks.record
python -m benchmarks.prediction fits           # how those ran on the card
python -m benchmarks.prediction speed          # time and RAM against depth, and the refusal of a long step
"""

from benchmarks.forked import Job, run_forked  # isort: skip

import argparse
import json
import resource
import statistics
import time
from pathlib import Path

import torch

from benchmarks.architectures import models
from benchmarks.predicted import as_recorded, build, recording, trace_of, trace_of_row
from leanstep.backends.cards import find_card
from leanstep.core.errors import TraceTooLongError
from leanstep.core.trace import Operator
from leanstep.runtime.workload import Workload, default_loss
from leanstep.tracing.allocator import runs_under, smallest_cap
from leanstep.tracing.footprint import footprint, safety_margin
from leanstep.tracing.simulation import without_data
from leanstep.units import MIB, format_size

H100 = find_card("H100")
SMALL_WORKLOADS = ("resnet50", "unet_dice", "flow_log_prob", "lstm_time_first", "graph_sparse_mm")


@as_recorded()
def accuracy(_):
    measured = recording("models")
    groups = {
        "reference workloads": [row for row in recording("reference") if "error" not in row],
        "studied models": [row for row in measured if row["workload"] in models.STUDIED],
        "models set aside": [row for row in measured if row["workload"] in models.SET_ASIDE],
    }
    for title, rows in groups.items():
        errors = []
        for row in rows:
            name, truth = f"{row['workload']} {row['precision']}", row["peak_allocated_bytes"]
            try:
                predicted = footprint(trace_of_row(row, H100), H100).peak_allocated_bytes
            except ImportError as error:
                print(f"  {name:28} skipped: {error}")
                continue
            errors.append(abs(predicted / truth - 1))
            print(f"  {name:28} {format_size(truth):>9} {predicted / truth - 1:+7.2%}", flush=True)
        print(f"{title}: {len(errors)} rows, median {statistics.median(errors):.2%}, worst {max(errors):.2%}")


def tightest_budget(trace, expandable):
    budget = smallest_cap(trace, H100, expandable=expandable)
    while not runs_under(trace, H100, budget - safety_margin(trace, H100, budget), expandable=expandable):
        budget += max(2 * MIB, budget // 400)
    return budget


def budgets(options):
    rows = []
    for index, name in enumerate([*SMALL_WORKLOADS, *models.SET_ASIDE, *models.STUDIED]):
        row = {"workload": name, "precision": ("fp32", "bf16")[index % 2]}
        trace = trace_of_row(row, H100)
        rows += [row | {"expandable": mode, "budget": tightest_budget(trace, mode)} for mode in (True, False)]
    options.file.write_text(json.dumps(rows))


@as_recorded()
def fits(_):
    for expandable, title in ((True, "expandable segments"), (False, "fixed segments")):
        rows = [row for row in recording("fits") if row["expandable"] == expandable]
        failed = [row["workload"] for row in rows if row.get("out_of_memory")]
        print(f"{title}: {len(rows) - len(failed)} of {len(rows)} ran", *failed)
        for figure in ("reserved", "allocated"):
            unused = statistics.median(1 - row[f"peak_{figure}_bytes"] / row["budget"] for row in rows)
            print(f"  never {figure}, in the median: {unused:.1%} of the budget")


def timed_trace(workload):
    """The second trace, since a plan makes dozens and the first fills the caches."""
    trace_of(workload, H100, "bf16", steps=1)
    start = time.process_time()
    trace = trace_of(workload, H100, "bf16", steps=1)
    seconds = time.process_time() - start
    operators = sum(isinstance(event, Operator) for event in trace.events)
    ram = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"text": f"{operators} operators, {seconds:.2f} s a step, {format_size(ram)} of RAM"}


def llama(layers):
    contents = models.hub("LlamaForCausalLM", models.text(2048), 4, num_hidden_layers=layers, use_cache=False)
    with without_data(H100):
        model = contents["build_model"]()
        workload = Workload(
            model, contents["build_optimizer"](model), default_loss, contents["build_batch"](4)
        )
    return timed_trace(workload)


def endless():
    def loss_fn(model, batch):
        while True:
            batch = model(batch)

    model, start = torch.nn.Linear(64, 64), time.process_time()
    try:
        trace_of(Workload(model, torch.optim.SGD(model.parameters()), loss_fn, torch.ones(8, 64)), H100)
    except TraceTooLongError:
        return {"text": f"refused after {time.process_time() - start:.1f} s"}


def speed(_):
    jobs = [
        Job({"name": "GPT-2 small"}, lambda: timed_trace(build("gpt2_small", H100))),
        Job({"name": "Llama 7 B, 32 layers"}, llama, (32,)),
        Job({"name": "Llama 65 B, 320 layers"}, llama, (320,), seconds=300),
        Job({"name": "an endless step"}, endless),
    ]
    for row in run_forked(jobs):
        print(f"{row['name']}: {row.get('text') or row['error']}")


def main():
    commands = {command.__name__: command for command in (accuracy, budgets, fits, speed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("file", nargs="?", type=Path, default=Path("budgets.json"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    commands[options.command](options)


if __name__ == "__main__":
    main()
