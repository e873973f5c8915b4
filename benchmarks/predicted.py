"""The textbook loop, simulated. Shared by the prediction benchmark and the tests."""

import gzip
import json
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.architectures import layers, models
from benchmarks.record import recompute_blocks
from leanstep._torch import find_operator
from leanstep.core import tracer
from leanstep.core.trace import Allocation, Note, Release
from leanstep.runtime.workload import Workload
from leanstep.tracing.cuda import attention
from leanstep.tracing.fakes import fake_like
from leanstep.tracing.simulation import simulate, simulate_script, without_data

RECORDINGS = Path(__file__).parent / "recordings"


def _read(name):
    plain = RECORDINGS / f"{name}.json"
    text = (
        plain.read_bytes() if plain.exists() else gzip.decompress(plain.with_suffix(".json.gz").read_bytes())
    )
    return json.loads(text)


def recording(name):
    """Rows that benchmarks.record measured on an H100."""
    return _read(name)["rows"]


@contextmanager
def as_recorded():
    """Inside, attention's kernel is the one that the recordings' torch picks. Later ones pick others."""
    release = _read("attention")["measured_on"]["torch"]
    with patch.object(attention, "torch_release", lambda: release):
        yield


def build(name, hardware, batch_size=None):
    contents = models.load(name)
    with without_data(hardware):
        model = contents["build_model"]().train()
        batch = contents["build_batch"](batch_size or contents["BATCH_SIZE"])
        return Workload(model, contents["build_optimizer"](model), contents["loss_fn"], batch)


def plain_steps(workload, batch, device_type, precision="fp32", steps=2):
    for _ in range(steps):
        tracer.note("step")
        tracer.note("phase", "forward")
        with torch.autocast(device_type, layers.PRECISIONS[precision], enabled=precision != "fp32"):
            loss = workload.loss_fn(workload.model, batch)
        tracer.note("phase", "backward")
        loss.backward()
        tracer.note("phase", "optimizer")
        workload.optimizer.step()
        workload.optimizer.zero_grad()


def trace_of(workload, hardware, precision="fp32", *, steps=2, **options):
    with simulate(workload, hardware, **options) as simulation:
        plain_steps(workload, simulation.batch, hardware.kind, precision, steps)
    return simulation.trace()


def trace_of_row(row, hardware, steps=2):
    workload = build(row["workload"], hardware)
    if row.get("recompute"):
        recompute_blocks(workload.model)
    return trace_of(workload, hardware, row["precision"], steps=steps)


def predict_case(case, hardware, precision):
    """The figures of `record.measure_case`, which leave out the BLAS workspaces."""
    with simulate_script(hardware, attribute=False) as simulation:
        dtype = layers.run_case(case, hardware.kind, precision, lambda: tracer.note("mark"))
    live, peak, found = 0, 0, []
    for event in simulation.trace().events:
        allocation = event.allocation if isinstance(event, Release) else event
        if isinstance(allocation, Allocation) and not allocation.on_host and "cuBLAS" not in allocation.op:
            live += allocation.bytes if allocation is event else -allocation.bytes
            peak = max(peak, live)
        elif isinstance(event, Note):
            found.append((live, peak))
            peak = live
    return {"dtype": dtype} | {
        f"{phase}_{figure}": value - found[0][0]
        for phase, values in zip(("forward", "backward"), found[1:], strict=True)
        for figure, value in zip(("kept", "peak"), values, strict=True)
    }


def _argument(value):
    if isinstance(value, list):
        return [_argument(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "torch" in value:
        name = value["torch"].removeprefix("torch.")
        return getattr(torch, name) if name != value["torch"] else torch.device("cpu")
    dtype = getattr(torch, value["dtype"])
    return fake_like(torch.empty_strided(value["shape"], value["stride"], dtype=dtype, device="meta"))


def predict_kernel(row, hardware):
    """A recorded operator call, simulated: its results, and its requests as `record.compact` has them."""
    args, kwargs = _argument(row["args"]), {key: _argument(value) for key, value in row["kwargs"].items()}
    with simulate_script(hardware, attribute=False) as simulation:
        results = find_operator(row["op"])(*args, **kwargs)
    positions, events = {}, []
    for event in simulation.trace().events:
        if isinstance(event, Allocation) and event.op and event.bytes and "cuBLAS" not in event.op:
            events.append(event.bytes)
            positions[event] = len(events)
        elif isinstance(event, Release) and event.allocation in positions:
            events.append(-positions[event.allocation])
    return results, events


def peak_and_kept(events):
    live = peak = 0
    for event in events:
        if isinstance(event, int):
            live += event if event > 0 else -events[-event - 1]
            peak = max(peak, live)
    return peak, live
