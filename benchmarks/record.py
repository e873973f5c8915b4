"""Record what a CUDA card really allocates, with torch alone. Predictions are compared with this.

python -m benchmarks.record FOLDER [PART ...] [--budgets FILE]
"""

from benchmarks.forked import Job, run_forked  # isort: skip

import argparse
import contextlib
import gc
import gzip
import json
import os
import random
import time
from dataclasses import replace
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from benchmarks.architectures import layers, models

MIB, GIB = 2**20, 2**30
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
# Workload, precision, whether blocks are recomputed, and caps in GiB.
CAPPED = (
    ("resnet50", "fp32", True, (0, 3.5, 3.0, 2.75)),
    ("resnet50", "bf16", True, (0, 1.75, 1.6)),
    ("resnet50", "fp32", False, (0, 5.7)),
    ("unet_dice", "bf16", False, (0, 6.4, 6.0)),
    ("lstm_time_first", "fp32", False, (5.2,)),
    ("flow_log_prob", "bf16", False, (4.0,)),
)


def set_cap(size):
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, (size + 0.5) / total) if size else 1.0)


def expand_segments():
    """The environment is read as torch is imported, which was before the fork."""
    if os.environ.get("PYTORCH_CUDA_ALLOC_CONF"):
        torch._C._accelerator_setAllocatorSettings(os.environ["PYTORCH_CUDA_ALLOC_CONF"])


def start_history():
    expand_segments()
    torch.cuda.init()
    torch.cuda.memory._record_memory_history("all", context=None, max_entries=10_000_000)


def history():
    """Rows of action, address and requested size. A refused request is an "oom"."""
    kept = {"alloc", "free_completed", "oom"}
    entries = torch.cuda.memory._snapshot()["device_traces"][0]
    return [(e["action"], e.get("addr", 0), e["size"]) for e in entries if e["action"] in kept]


def compact(entries):
    """A request is its size, a refused one is [size], and a release is minus the request's position."""
    positions, events = {}, []
    for action, address, size in entries:
        if action == "alloc":
            positions[address] = len(events) + 1
            events.append(size)
        elif action == "oom":
            events.append([size])
        elif address in positions:
            events.append(-positions.pop(address))
    return events


def history_length():
    stats = torch.cuda.memory_stats_as_nested_dict()
    return stats["allocation"]["all"]["allocated"] + stats["allocation"]["all"]["freed"] + stats["num_ooms"]


def described(value):
    if isinstance(value, torch.Tensor):
        if value.layout is not torch.strided:
            return {"sparse": str(value.layout), "shape": list(value.shape), "entries": value._nnz()}
        layout = {"shape": list(value.shape), "stride": list(value.stride()), "dtype": str(value.dtype)[6:]}
        return layout | {"bytes": value.untyped_storage().nbytes() * value.is_cuda}
    if isinstance(value, list | tuple):
        return [described(item) for item in value]
    if isinstance(value, torch.dtype | torch.device | torch.layout | torch.memory_format):
        return {"torch": str(value)}
    return value if isinstance(value, int | float | str | None) else None


class Kernels(TorchDispatchMode):
    """Notes which stretch of the allocator's history each distinct operator call caused."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.is_view or operator.namespace != "aten" or len(tree_leaves(args)) > 400:
            return operator(*args, **kwargs)
        call = {
            "op": str(operator)[5:],
            "args": described(args),
            "kwargs": {k: described(v) for k, v in kwargs.items()},
        }
        key = json.dumps(call)
        if key in self.calls:
            return operator(*args, **kwargs)
        start = history_length()
        result = operator(*args, **kwargs)
        self.calls[key] = call | {"results": described(result), "events": (start, history_length())}
        return result

    def rows(self):
        entries = history()
        return [call | {"events": compact(entries[slice(*call["events"])])} for call in self.calls.values()]


def recompute_blocks(model):
    for module in model.modules():
        if type(module).__name__ == "Bottleneck":
            module.forward = lambda x, forward=module.forward: checkpoint(forward, x, use_reentrant=False)


def plain_loop(name, precision, recompute=False, cap=0, keep=""):
    """Three steps of the textbook loop. `keep` may ask for the "history" or for the "kernels" of a fourth."""
    start_history()
    set_cap(cap)
    workload = models.load(name)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = workload["build_model"]().train()
    model.cuda()
    if recompute:
        recompute_blocks(model)
    optimizer = workload["build_optimizer"](model)
    batch = tree_map_only(torch.Tensor, torch.Tensor.cuda, workload["build_batch"](workload["BATCH_SIZE"]))
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    phases, reserved = {}, 0

    def close(phase):
        nonlocal reserved
        phases[phase] = max(phases.get(phase, 0), torch.cuda.max_memory_allocated())
        reserved = max(reserved, torch.cuda.max_memory_reserved())
        torch.cuda.reset_peak_memory_stats()

    def steps(count):
        for _ in range(count):
            with torch.autocast("cuda", layers.PRECISIONS[precision], enabled=precision != "fp32"):
                loss = workload["loss_fn"](model, batch)
            close("forward")
            loss.backward()
            close("backward")
            optimizer.step()
            optimizer.zero_grad()
            close("optimizer")

    row = {"batch_size": workload["BATCH_SIZE"]}
    try:
        steps(3)
    except torch.OutOfMemoryError:
        row["out_of_memory"] = True
    row |= {"peak_allocated_bytes": max(phases.values(), default=0), "peak_reserved_bytes": reserved}
    row["phase_peak_bytes"] = dict(phases)
    if "history" in keep:
        row["history"] = compact(history())
    if "kernels" in keep:
        with Kernels() as kernels:
            steps(1)
        row["kernels"] = kernels.rows()
    return row


def warm_up():
    """Opens the BLAS workspaces of both threads."""
    layer = torch.nn.Linear(64, 64, device="cuda")
    layer(torch.ones(64, 64, device="cuda")).sum().backward()


def measure_case(case, precision):
    gc.collect()
    torch.cuda.empty_cache()
    marks = []

    def mark():
        requested = torch.cuda.memory_stats_as_nested_dict()["requested_bytes"]["all"]
        marks.append((requested["current"], requested["peak"]))
        torch.cuda.reset_peak_memory_stats()

    try:
        dtype = layers.run_case(case, "cuda", precision, mark)
    except (RuntimeError, ValueError) as error:
        return {"error": f"{type(error).__name__}: {error}"[:120]}
    start = marks[0][0]
    return {"dtype": dtype} | {
        f"{phase}_{figure}": value - start
        for phase, values in zip(("forward", "backward"), marks[1:], strict=True)
        for figure, value in zip(("kept", "peak"), values, strict=True)
    }


def layer_cases(precision, names):
    start_history()
    warm_up()
    cases, kernels = {}, Kernels()
    for name in names:
        cases[name] = measure_case(layers.CASES[name], precision)
        with kernels:
            measure_case(layers.CASES[name], precision)
    return {"cases": cases, "kernels": kernels.rows()}


class Squeezed(Kernels):
    """Leaves each convolution room for its results and for `share` of that again."""

    share = 0.0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "convolution" not in str(operator):
            return operator(*args, **(kwargs or {}))
        meta = tree_map_only(torch.Tensor, lambda t: t.to("meta"), args)
        results = sum(t.nbytes for t in tree_leaves(operator(*meta)) if t is not None)
        torch.cuda.empty_cache()
        set_cap(torch.cuda.memory_reserved() + int(results * (1 + self.share)) + 26 * MIB)
        start = history_length()
        try:
            return super().__torch_dispatch__(operator, types, args, kwargs)
        except RuntimeError as error:
            call = {"op": str(operator)[5:], "args": described(args), "kwargs": {}, "error": str(error)[:60]}
            self.calls[str(call)] = call | {"events": (start, history_length())}
            raise
        finally:
            set_cap(0)


def random_kernels(kind, first_seed, seconds, squeezed=False):
    start_history()
    warm_up()
    kernels, end = Squeezed() if squeezed else Kernels(), time.monotonic() + seconds
    for seed in range(first_seed, first_seed + 400):
        if time.monotonic() > end:
            break
        precision = ("fp32", "bf16", "fp32", "bf16", "fp16")[seed % 5]
        kernels.share = seed % 2
        with contextlib.suppress(RuntimeError, ValueError), kernels:
            layers.run_case(getattr(layers, f"random_{kind}")(seed), "cuda", precision, lambda: None)
        torch.cuda.empty_cache()
    words = ("convolution", "rnn", "attention")
    return {"kernels": [row for row in kernels.rows() if any(word in row["op"] for word in words)]}


def attention_choices():
    letters = {0: "m", 1: "f", 2: "e", 3: "c"}
    choices = []
    for *args, grouped in layers.attention_grid("cuda"):
        try:
            choices.append(letters[torch._fused_sdp_choice(*args, enable_gqa=grouped)])
        except RuntimeError:
            choices.append("!")
    return {"choices": "".join(choices)}


def random_history(seed, cap):
    """Requests of all sizes, with the reserved bytes after each."""
    pick = random.Random(seed)
    expand_segments()
    set_cap(cap)
    live, events, reserved = {}, [], []
    for _ in range(1200):
        if live and pick.random() < 0.35 + len(live) / 400:
            position = pick.choice(list(live))
            del live[position]
            events.append(-position)
        else:
            size = int(2 ** pick.uniform(12, 27.5))
            try:
                live[len(events) + 1] = torch.empty(size, dtype=torch.uint8, device="cuda")
                events.append(size)
            except torch.OutOfMemoryError:
                events.append([size])
        reserved.append(torch.cuda.memory_reserved() // MIB)
    return {"history": events, "reserved_mib": reserved}


def model_jobs():
    for name in [*models.STUDIED, *models.SET_ASIDE]:
        for precision in ("fp32", "bf16"):
            keep = "kernels" if name in models.STUDIED else ""
            yield Job(
                {"workload": name, "precision": precision},
                plain_loop,
                (name, precision, False, 0, keep),
                gib=5.5,
            )


def layer_jobs():
    names = list(layers.CASES)
    for precision in layers.PRECISIONS:
        for part in range(3):
            yield Job({"precision": precision}, layer_cases, (precision, names[part::3]), gib=1.5)


def recurrence_jobs():
    for index in range(3):
        yield Job({"kind": "recurrence"}, random_kernels, ("recurrence", 400 * index, 15), gib=4)


def kernel_jobs():
    for kind, count in (("convolution", 5), ("attention", 2)):
        for index in range(count):
            yield Job({"kind": kind}, random_kernels, (kind, 400 * index, 20), gib=4)
    yield Job({"kind": "squeezed"}, random_kernels, ("convolution", 0, 20, True), gib=3)
    for name, gib in (("unet_dice", 17), ("resnet50", 8), ("graph_sparse_mm", 8)):
        yield Job({"kind": name}, plain_loop, (name, "fp32", False, 0, "kernels"), gib=gib)
    for name in ("unet_dice", "resnet50"):
        yield Job({"kind": name}, plain_loop, (name, "bf16", False, 0, "kernels"), gib=8)


def allocator_jobs():
    for expandable in (False, True):
        environment = EXPANDABLE if expandable else {}
        for seed, cap in enumerate((0, 700 * MIB, 1000 * MIB)):
            yield Job(
                {"cap": cap, "expandable": expandable},
                random_history,
                (seed, cap),
                3,
                environment=environment,
            )
        for name, precision, recompute, caps in CAPPED:
            for cap in (int(gib * GIB) for gib in caps):
                label = {"workload": name, "precision": precision, "recompute": recompute, "cap": cap}
                args = (name, precision, recompute, cap, "history")
                yield Job(
                    label | {"expandable": expandable},
                    plain_loop,
                    args,
                    (cap / GIB or 7) + 1,
                    environment=environment,
                )


def fits_jobs(budgets):
    for row in budgets:
        args = (row["workload"], row["precision"], False, row["budget"])
        environment = EXPANDABLE if row["expandable"] else {}
        yield Job(row, plain_loop, args, row["budget"] / GIB + 0.8, environment=environment)


PARTS = {
    "attention": lambda: [Job({}, attention_choices, gib=1)],
    "layers": layer_jobs,
    "recurrence": recurrence_jobs,
    "kernels": kernel_jobs,
    "allocator": allocator_jobs,
    "models": model_jobs,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", help=f"among {', '.join(PARTS)}")
    parser.add_argument("--processes", type=int, default=14)
    parser.add_argument("--seconds", type=float, default=600, help="for everything")
    parser.add_argument("--only", nargs="*", help="of the models, just these")
    parser.add_argument(
        "--budgets", type=Path, help="from `benchmarks.prediction budgets`; adds the part 'fits'"
    )
    options = parser.parse_args()
    torch.set_num_threads(1)
    models.import_libraries()
    parts = {part: list(PARTS[part]()) for part in options.parts or ([] if options.budgets else PARTS)}
    if options.only:
        parts["models"] = [job for job in parts["models"] if job.label["workload"] in options.only]
    if options.budgets:
        parts["fits"] = list(fits_jobs(json.loads(options.budgets.read_text())))
    jobs = [replace(job, label=job.label | {"part": part}) for part in parts for job in parts[part]]
    rows = {part: [] for part in parts}
    for row in run_forked(jobs, processes=options.processes, seconds=options.seconds):
        rows[row.pop("part")].append(row)
        if "error" in row:
            print({key: value for key, value in row.items() if key != "traceback"})
    setup = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version(),
    }
    options.folder.mkdir(parents=True, exist_ok=True)
    for part, found in rows.items():
        with gzip.open(options.folder / f"{part}.json.gz", "wt", compresslevel=4) as file:
            json.dump({"measured_on": setup, "rows": found}, file, separators=(",", ":"))


if __name__ == "__main__":
    main()
