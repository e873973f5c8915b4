"""The CUDA rules, against what an H100 really did. benchmarks/record.py made the recordings."""

import statistics
from importlib.metadata import version

import pytest
import torch

from benchmarks.architectures import layers
from benchmarks.predicted import (
    as_recorded,
    peak_and_kept,
    predict_case,
    predict_kernel,
    recording,
    trace_of_row,
)
from leanstep.backends.cards import find_card
from leanstep.core.trace import Allocation, Release, Trace
from leanstep.tracing.allocator import replay, runs_under, smallest_cap
from leanstep.tracing.cuda.attention import Attention, choose_backend
from leanstep.tracing.cuda.caching_allocator import CachingAllocator
from leanstep.tracing.footprint import footprint, safety_margin
from leanstep.units import MIB
from tests.contract.tracing.support import H100

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:Mismatch dtype")


@pytest.fixture(autouse=True, scope="module")
def rules_of_the_recordings():
    with as_recorded():
        yield


def label(row):
    return "-".join(str(row[key]) for key in ("workload", "precision", "cap", "expandable") if key in row)


def rows_of(name, **wanted):
    return [row for row in recording(name) if all(row.get(key) in values for key, values in wanted.items())]


@pytest.mark.parametrize("row", recording("reference"), ids=label)
def test_reference_workloads(row):
    if "OutOfMemory" in row.get("error", ""):
        assert not runs_under(trace_of_row(row, H100), H100, H100.capacity_bytes, expandable=False)
    elif "error" in row:
        with pytest.raises(RuntimeError, match=r"binary_cross_entropy|addmm_sparse_cuda"):
            trace_of_row(row, H100)
    else:
        predicted = footprint(trace_of_row(row, H100), H100)
        assert predicted.peak_allocated_bytes == pytest.approx(row["peak_allocated_bytes"], rel=0.005)
        assert predicted.at_rest_bytes[1] == pytest.approx(row["allocated_between_steps_bytes"], rel=0.02)
        for phase, peak in row["phase_peak_bytes"].items():
            assert predicted.by_phase[phase] == pytest.approx(peak, rel=0.02)


@pytest.mark.parametrize(
    "row",
    rows_of("models", workload={"mixtral", "whisper", "packed_gru", "llama_lora"}, precision={"bf16"}),
    ids=label,
)
def test_other_architectures(row):
    predicted = footprint(trace_of_row(row, H100), H100).peak_allocated_bytes
    # Another release of transformers is other code than what was recorded.
    tolerance = 0.02 if version("transformers").startswith("5.17.") else 0.05
    assert predicted == pytest.approx(row["peak_allocated_bytes"], rel=tolerance)


# Where the prediction is known to be off by more: cuDNN's choices, and formulas that autograd changes
# when it is observed.
ROUGH = {"conv1d", "conv1d_strided", "conv2d", "bce_logits", "prod", "cumprod", "batch_norm_strided"}


@pytest.mark.parametrize("precision", layers.PRECISIONS)
def test_layers_keep_and_take_what_they_do_on_the_card(precision):
    wrong = {}
    for row in rows_of("layers", precision={precision}):
        for name, truth in row["cases"].items():
            if name == "rms_norm" and precision != "fp32" and torch.__version__ >= "2.12":
                continue  # autocast treats it differently since the recording's torch
            if name == "l1" and torch.__version__ >= "2.14":
                continue  # in newer torch its backward makes one tensor fewer
            if "error" in truth:
                with pytest.raises(RuntimeError):
                    predict_case(layers.CASES[name], H100, precision)
                continue
            predicted = predict_case(layers.CASES[name], H100, precision)
            assert predicted["dtype"] == truth["dtype"], name
            for figure, value in truth.items():
                if figure != "dtype" and not (name in ROUGH and "peak" in figure):
                    expected = pytest.approx(value, rel=0.1 if "peak" in figure else 0.01, abs=MIB / 4)
                    if predicted[figure] != expected:
                        wrong[name, figure] = (predicted[figure], value)
    assert not wrong


@pytest.mark.parametrize(
    ("kind", "median", "upper_quartile"),
    [
        ("attention", 0.001, 0.01),
        ("reduction", 0.01, 0.02),
        ("recurrence", 0.02, 0.1),
        ("convolution", 0.01, 0.2),
    ],
)
def test_memory_inside_kernels(kind, median, upper_quartile):
    errors = []
    for row in rows_of("kernels", kind={kind})[0]["kernels"]:
        (peak, kept), truth = peak_and_kept(predict_kernel(row, H100)[1]), peak_and_kept(row["events"])
        errors.append(abs((peak - kept) - (truth[0] - truth[1])) / truth[0])
    assert statistics.median(errors) <= median and statistics.quantiles(errors, n=4)[-1] <= upper_quartile


def test_the_attention_kernel_is_the_one_that_torch_picks():
    chosen = "".join(choose_backend(Attention(*args), (9, 0))[0] for args in layers.attention_grid("meta"))
    assert chosen == recording("attention")[0]["choices"]


@pytest.mark.parametrize(
    ("card", "dtype", "width", "masked", "backend"),
    [
        ("A100", torch.bfloat16, 64, False, "flash"),
        ("A100", torch.bfloat16, 64, True, "efficient"),
        ("A100", torch.float16, 208, False, "flash"),
        ("RTX 3090", torch.float16, 208, False, "efficient"),
        ("T4", torch.float16, 64, False, "efficient"),
        ("T4", torch.bfloat16, 64, False, "math"),
        ("T4", torch.float32, 30, False, "efficient"),
    ],
)
def test_older_cards_have_fewer_attention_kernels(card, dtype, width, masked, backend):
    query = torch.empty(1, 2, 16, width, dtype=dtype, requires_grad=True)
    call = Attention(query, query, query, torch.empty(16, 16) if masked else None)
    assert choose_backend(call, find_card(card).capability) == backend
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert choose_backend(call, find_card(card).capability) == "math"


@pytest.mark.parametrize("row", rows_of("allocator", workload={None}), ids=label)
def test_the_allocator_reserves_and_refuses_request_by_request(row):
    allocator, blocks = CachingAllocator(row["cap"] or None, expandable=row["expandable"]), {}
    for position, (event, reserved) in enumerate(zip(row["history"], row["reserved_mib"], strict=True), 1):
        if isinstance(event, list):
            assert allocator.allocate(event[0]) is None
        elif event > 0:
            blocks[position] = allocator.allocate(event)
        else:
            allocator.free(blocks.pop(-event))
        assert allocator.reserved == reserved * MIB


def trace_of_history(history):
    """A request that was refused and survived, or released at once, was a workspace."""
    events, made = [], {}
    for position, event in enumerate(history, 1):
        if isinstance(event, list):
            events.append(refused := Allocation(event[0], op=str(position), optional=position < len(history)))
            events.append(Release(refused))
        elif event > 0:
            made[position] = Allocation(
                event, op=str(position), optional=-position in history[position : position + 1]
            )
            events.append(made[position])
        else:
            events.append(Release(made[-event]))
    return Trace(events)


@pytest.mark.parametrize("row", [row for row in recording("allocator") if "workload" in row], ids=label)
def test_real_histories_replay_as_they_ran(row):
    if (row["cap"], row["expandable"]) == (2816 * MIB, False):
        pytest.xfail("the driver's addresses broke a tie between equal blocks the other way")
    history = row["history"]
    if row.get("out_of_memory"):  # drop the unwinding
        history = history[: max(i for i, event in enumerate(history) if isinstance(event, list)) + 1]
    outcome = replay(trace_of_history(history), row["cap"], expandable=row["expandable"])
    assert (outcome is None) == row.get("out_of_memory", False)
    if outcome is not None:
        assert outcome.peak_reserved == pytest.approx(row["peak_reserved_bytes"], rel=0.01)


@pytest.mark.parametrize("row", rows_of("allocator", workload={"resnet50"}, cap={3584 * MIB}), ids=label)
def test_workspaces_that_fit_under_a_cap_count_in_the_peak(row):
    predicted = footprint(trace_of_row(row, H100), H100, budget=row["cap"], expandable=row["expandable"])
    assert predicted.peak_allocated_bytes == pytest.approx(row["peak_allocated_bytes"], rel=0.01)
    assert predicted.peak_reserved_bytes <= row["cap"]


def test_no_budget_that_ran_out_of_memory_is_said_to_fit():
    failed = rows_of("allocator", out_of_memory={True}) + rows_of("fits", out_of_memory={True})
    for row in failed:
        trace, budget = trace_of_row(row, H100), row.get("budget") or row["cap"]
        cap = budget - safety_margin(trace, H100, budget)
        assert not runs_under(trace, H100, cap, expandable=row["expandable"]), label(row)
    assert failed


def test_expandable_segments_rescue_a_fragmented_step():
    row = rows_of("allocator", workload={"lstm_time_first"}, expandable={True})[0]
    trace = trace_of_row(row, H100)
    expandable, fixed = (smallest_cap(trace, H100, expandable=mode) for mode in (True, False))
    assert row["peak_allocated_bytes"] < expandable < row["cap"] < fixed
    assert runs_under(trace, H100, fixed, expandable=False)
