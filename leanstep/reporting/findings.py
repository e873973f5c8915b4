"""What stands out in the plain loop's memory, each with its evidence and a remedy."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import nn

from leanstep.core import trees
from leanstep.core.figures import Finding
from leanstep.core.hardware import Hardware
from leanstep.core.plans import Plan
from leanstep.core.trace import Allocation, Release, Trace
from leanstep.reporting.platform import fragmentation_remedy
from leanstep.reporting.report import Report
from leanstep.runtime.workload import Workload
from leanstep.strategies.base import Saving
from leanstep.strategies.registry import STRATEGIES
from leanstep.units import MIB, format_size

# Shares of the peak, from which something is worth a paragraph.
_NOTABLE, _DOMINANT = 0.15, 0.3
_MULTIPLES = {2: ("doubles", "twofold"), 3: ("triples", "threefold"), 4: ("quadruples", "fourfold")}


@dataclass
class _Evidence:
    report: Report
    workload: Workload | None
    hardware: Hardware
    made: list[Allocation]  # everything that was ever on the device
    at_peak: list[Allocation]
    at_end: list[Allocation]
    gradient_bytes: int  # the most held at once

    @property
    def peak(self) -> int:
        return self.report.baseline.peak_allocated_bytes

    def share(self, size: float) -> str:
        return f"{min(1.0, size / self.peak):.0%}"

    def lasting(self, category: str) -> int:
        return _total(a for a in self.at_end if a.category == category)

    def handled_by(self, saving: Saving) -> str:
        """A sentence that names the plan's strategies that lower this, or nothing."""
        used = self.lowering(saving, "chosen")
        return f"The plan uses {' and '.join(used)} for this. " if used else ""

    def lowering(self, saving: Saving, status: str) -> list[str]:
        rows = self.report.strategies
        return [row.name for row in rows if row.status == status and saving in STRATEGIES[row.name].lowers]


def find(
    report: Report, baseline: Trace, workload: Workload | None, hardware: Hardware | None = None
) -> list[Finding]:
    """`report` has everything else filled in. `workload` is None for a script's own loop."""
    if not report.baseline.peak_allocated_bytes:
        return []
    hardware = hardware or Hardware(report.device_kind, report.device, 0, 0, 0, 0)
    evidence = _gather(report, baseline, workload, hardware)
    rules: list[Callable[[_Evidence], Finding | None]] = [
        _square_attention,
        _large_tensor,
        _large_weight,
        _batch_will_not_help,
        _optimizer_state,
        _update_temporary,
        _fragmentation,
    ]
    findings = [finding for rule in rules if (finding := rule(evidence))]
    return findings or [finding for finding in [_saved_activations(evidence)] if finding]


def _total(allocations: Iterable[Allocation]) -> int:
    return sum(allocation.bytes for allocation in allocations)


def _gather(report: Report, trace: Trace, workload: Workload | None, hardware: Hardware) -> _Evidence:
    held = most = peak_index = gradients = most_gradients = 0
    made: dict[Allocation, int] = {}
    released: dict[Allocation, int] = {}
    for index, event in enumerate(trace.events):
        allocation, sign = (event.allocation, -1) if isinstance(event, Release) else (event, 1)
        if not isinstance(allocation, Allocation) or allocation.on_host:
            continue
        (made if sign > 0 else released)[allocation] = index
        held += sign * allocation.bytes
        gradients += sign * allocation.bytes * (allocation.category == "gradients")
        most_gradients = max(most_gradients, gradients)
        if held >= most:
            most, peak_index = held, index
    at_peak = [a for a, index in made.items() if index <= peak_index < released.get(a, math.inf)]
    return _Evidence(
        report,
        workload,
        hardware,
        list(made),
        at_peak,
        [a for a in made if a not in released],
        most_gradients,
    )


def _shape(shape: Iterable[int]) -> str:
    return " x ".join(map(str, shape))


def _place(allocation: Allocation) -> str:
    module = f" in module {allocation.module}" if allocation.module else ""
    return module + (f" at {allocation.source}" if allocation.source else "")


def _attention_matrices(evidence: _Evidence) -> tuple[Allocation, list[Allocation]] | None:
    """The largest softmax over a stack of square matrices, and all tensors of its size at the peak."""
    softmaxes = [
        a
        for a in evidence.made
        if "softmax" in a.op and "log_" not in a.op and "backward" not in a.op and _is_square_stack(a.shape)
    ]
    if not softmaxes:
        return None
    sizes = {(a.shape[-1], math.prod(a.shape)) for a in softmaxes}
    alike = [
        a
        for a in evidence.at_peak
        if _is_square_stack(a.shape) and (a.shape[-1], math.prod(a.shape)) in sizes
    ]
    return max(softmaxes, key=lambda a: a.bytes), alike


def _is_square_stack(shape: tuple[int, ...]) -> bool:
    return len(shape) >= 3 and shape[-1] == shape[-2] > 1


def _square_attention(evidence: _Evidence) -> Finding | None:
    found = _attention_matrices(evidence)
    if found is None or _total(found[1]) < _NOTABLE * evidence.peak:
        return None
    softmax, matrices = found
    length, size = softmax.shape[-1], _total(matrices)
    if "safe_softmax" not in softmax.op:  # which only scaled_dot_product_attention's fallback calls
        title = f"Attention is written out as S x S matrices (S = {length})"
        remedy = (
            "Call F.scaled_dot_product_attention, whose fused kernels never hold the matrix "
            "(transformers: attn_implementation='sdpa'; nn.MultiheadAttention: need_weights=False)."
        )
    else:
        title = f"Attention fell to the S x S kernel (S = {length})"
        remedy = (
            "No fused kernel takes these inputs. The usual causes are fp64, a head size that is no multiple "
            "of 8, bf16 before Ampere, and, before torch 2.14, grouped queries without flash attention: in "
            "fp32, before Ampere or on Windows. Mixed precision or a newer torch often ends it."
            if evidence.hardware.is_gpu
            else "The CPU's fused kernel takes no attention dropout and no mask that needs a gradient. "
            "A GPU may not have this cost: plan with --gpu NAME to see."
        )
    return Finding(
        "square_attention",
        title,
        f"{len(matrices)} tensors such as the {_shape(softmax.shape)} softmax{_place(softmax)} hold "
        f"{format_size(size)}, {evidence.share(size)} of the peak. They grow with the square of the length.",
        remedy,
    )


def _large_tensor(evidence: _Evidence) -> Finding | None:
    attention = set((_attention_matrices(evidence) or (None, []))[1])
    weights = {a.shape for a in evidence.made if a.category == "parameters"}
    passing = [
        a
        for a in evidence.at_peak
        if a.category in ("activations", "temporaries", "inputs", "buffers")
        and a.shape
        and a.shape not in weights
        and a.shape[::-1] not in weights
        and a not in attention
    ]
    if not passing:
        return None
    largest = max(passing, key=lambda a: a.bytes)
    copies = [a for a in passing if math.prod(a.shape) == math.prod(largest.shape)]
    size = _total(copies)
    if largest.bytes < 0.1 * evidence.peak or size < _DOMINANT * evidence.peak:
        return None
    shape, dtype = _shape(largest.shape), largest.dtype.removeprefix("torch.")
    made = (
        f"{largest.op} makes it{_place(largest)}." if largest.op else f"It is among the {largest.category}."
    )
    if len(copies) == 1:
        title = f"One {shape} tensor is {evidence.share(size)} of the peak"
        facts = f"{made} In {dtype} it takes {format_size(size)}."
    else:
        title = f"{len(copies)} tensors of size {shape} are {evidence.share(size)} of the peak"
        facts = f"{made} In {dtype} it takes {format_size(largest.bytes)}; all take {format_size(size)}."
    return Finding("large_tensor", title, facts, _large_tensor_remedy(evidence, largest, copies))


def _large_tensor_remedy(evidence: _Evidence, largest: Allocation, copies: list[Allocation]) -> str:
    if largest.category in ("inputs", "buffers"):
        return (
            "Store it in a narrower or a sparse type, or keep it on the host and move over the part in use."
        )
    if any("log_softmax" in a.op or "nll_loss" in a.op for a in copies):
        return evidence.handled_by("logits") + (
            "The logits need not exist all at once: the last layer and the loss can run on a slice of "
            "positions at a time, or only on those that have a label."
        )
    if len(largest.shape) >= 2 and largest.shape[-1] == largest.shape[-2] and "mm" in largest.op:
        return evidence.handled_by("pairs") + (
            "It holds a product for every pair of rows. If only some pairs are used, compute only those, "
            "as in (a[i] * b[j]).sum(-1); if all are, go a block of rows at a time."
        )
    return evidence.handled_by("pairs") + (
        "Recomputing or offloading cannot shrink a single tensor. Make it in slices, or from a smaller input."
    )


def _large_weight(evidence: _Evidence) -> Finding | None:
    weights = [a for a in evidence.at_end if a.category == "parameters"]
    if not weights:
        return None
    largest, total = max(weights, key=lambda a: a.bytes), _total(weights)
    with_state = _total(
        a
        for a in evidence.at_peak
        if a.shape in (largest.shape, largest.shape[::-1]) and a.category != "activations"
    )
    if largest.bytes < 0.5 * total or with_state < _DOMINANT * evidence.peak:
        return None
    name, is_table = _name_of(largest, evidence.workload)
    remedy = evidence.handled_by("optimizer_state") + (
        "Only a smaller table shrinks the weights: fewer rows (a subword vocabulary, hashing) or a narrower "
        "one. Freezing it drops its gradient and optimizer state."
        if is_table
        else "Make that layer smaller, by pooling before it or factorising it. Freezing it drops its "
        "gradient and optimizer state."
    )
    return Finding(
        "large_weight",
        f"One {'embedding table' if is_table else 'parameter'} is {largest.bytes / total:.0%} of the weights",
        f"{name} is {_shape(largest.shape)}: {format_size(largest.bytes)} of {format_size(total)}. With the "
        f"gradient, state and temporaries of its shape it holds {format_size(with_state)}, "
        f"{evidence.share(with_state)} of the peak.",
        remedy,
    )


def _name_of(weight: Allocation, workload: Workload | None) -> tuple[str, bool]:
    """Its name, and whether it is an embedding table."""
    for path, module in workload.model.named_modules() if workload is not None else ():
        for name, parameter in module.named_parameters(path, recurse=False):
            if tuple(parameter.shape) == weight.shape:
                return name, isinstance(module, nn.Embedding | nn.EmbeddingBag)
    return (
        f"The weight of module {weight.module}" if weight.module else "It",
        "embed" in weight.module.lower(),
    )


def _batch_will_not_help(evidence: _Evidence) -> Finding | None:
    report = evidence.report
    room = report.budget_bytes - report.margin_bytes
    if evidence.peak <= room:
        return None
    scaling = report.batch
    floor = sum(map(evidence.lasting, ("parameters", "buffers", "optimizer_state"))) + evidence.gradient_bytes
    if scaling is not None and not report.fits and (most := scaling.largest_with_strategies):
        return _smaller_batch(report, most) if most < scaling.batch_size else None
    if scaling is not None and scaling.largest_plain != 0:
        return None
    if scaling is None and not report.fits and evidence.workload is not None:
        return None  # with strategies, one might
    if scaling is not None and floor <= room and _has_other_rows(evidence, scaling.batch_size):
        return None
    if scaling is not None and scaling.batch_size == 1:
        facts = f"The batch is one row already, and needs {format_size(evidence.peak)}"
    elif scaling is not None and scaling.fixed_bytes > room:
        fixed = scaling.fixed_bytes
        facts = (
            f"{format_size(fixed)}, {evidence.share(fixed)} of the peak, does not depend on the batch size"
        )
    elif floor > room:
        facts = f"Weights, gradients and optimizer state take {format_size(floor)} at any batch size"
    elif scaling is not None:
        facts = "Traced with a single row, the plain loop is still too large"
    else:
        return None
    return Finding(
        "batch_will_not_help",
        "A smaller batch size will not help",
        f"{facts}, against a budget of {format_size(report.budget_bytes)}.",
        "Keep the batch as it is: the plan fits by other means."
        if report.fits
        else f"Shrink what is listed under the verdict, or find {format_size(report.shortfall_bytes)} more.",
    )


def _smaller_batch(report: Report, rows: int) -> Finding:
    return Finding(
        "smaller_batch",
        f"A batch of {rows:,} would fit",
        f"Traced at that size, with strategies, the step fits {format_size(report.budget_bytes)}.",
        "That is another training, since this batch cannot be split exactly or is too large to hold. "
        f"To keep it, find {format_size(report.shortfall_bytes)} more.",
    )


def _has_other_rows(evidence: _Evidence, rows: int) -> bool:
    """Whether an input has a size of its own, such as a graph's edges, which was not made smaller."""
    tensors = trees.tensors_in(evidence.workload.batch) if evidence.workload is not None else []
    return any(tensor.numel() > 1 and rows not in tensor.shape[:3] for tensor in tensors)


def _multiple(ratio: float) -> tuple[str, str]:
    if abs(ratio - round(ratio)) < 0.15 and round(ratio) in _MULTIPLES:
        return _MULTIPLES[round(ratio)]
    return f"grows {ratio:.1f} times", f"{ratio:.1f} times"


def _optimizer_state(evidence: _Evidence) -> Finding | None:
    weights, state = evidence.lasting("parameters"), evidence.lasting("optimizer_state")
    if not weights or state < _NOTABLE * evidence.peak:
        return None
    workload, gradients = evidence.workload, evidence.gradient_bytes
    optimizer = "The optimizer" if workload is None else type(workload.optimizer).__name__
    return Finding(
        "optimizer_state",
        f"The model's memory {_multiple(1 + state / weights)[0]} after step 1, when optimizer state appears",
        f"{optimizer} makes {format_size(state)} of state in its first update, "
        f"beside {format_size(weights)} of "
        f"weights. While gradients are held too it is {_multiple(1 + (state + gradients) / weights)[1]}: "
        f"{format_size(weights + state + gradients)}. "
        "A first step that runs does not show that the second will.",
        (evidence.handled_by("optimizer_state") or _offload_hint(evidence))
        + "An optimizer with less state (8-bit Adam, Adafactor) needs less, but changes the training.",
    )


def _offload_hint(evidence: _Evidence) -> str:
    names = [
        name for name in evidence.lowering("optimizer_state", "not_needed") if STRATEGIES[name].uses_host
    ]
    return f"{names[0]} can keep the state on the host. " if names else ""


def _update_temporary(evidence: _Evidence) -> Finding | None:
    size = _total(a for a in evidence.at_peak if a.category == "temporaries" and "foreach" in a.op)
    if evidence.report.baseline.peak_phase != "optimizer" or size < _NOTABLE * evidence.peak:
        return None
    return Finding(
        "update_temporary",
        "The peak is in the optimizer's update",
        f"Its foreach kernels work on all parameters at once, and hold {format_size(size)} of temporaries, "
        f"{evidence.share(size)} of the peak.",
        evidence.handled_by("update") + "fused=True computes the same update without them.",
    )


def _fragmentation(evidence: _Evidence) -> Finding | None:
    report = evidence.report
    reserved, room = report.baseline.peak_reserved_bytes, report.budget_bytes - report.margin_bytes
    gap = reserved - evidence.peak
    if report.device_kind != "cuda" or gap < 32 * MIB or not evidence.peak <= room < reserved:
        return None
    if report.fits and not Plan.load(report.plan).strategies:
        return None  # the allocator gives back enough under the cap
    return Finding(
        "fragmentation",
        "The gap is fragmentation",
        f"The tensors take {format_size(evidence.peak)}, which is inside the budget, but torch reserves "
        f"{format_size(reserved)} to hold them. "
        f"The other {format_size(gap)} is free blocks in the wrong sizes.",
        evidence.handled_by("fragmentation") + fragmentation_remedy(evidence.hardware),
    )


def _saved_activations(evidence: _Evidence) -> Finding | None:
    """The ordinary case, said only when nothing else stands out."""
    saved = [a for a in evidence.at_peak if a.category == "activations"]
    size = _total(saved)
    if size < 0.5 * evidence.peak:
        return None
    return Finding(
        "saved_activations",
        f"Activations saved for backward are {evidence.share(size)} of the peak",
        f"{len(saved)} tensors hold {format_size(size)}, "
        f"against {format_size(evidence.lasting('parameters'))} "
        "of weights. They follow the size of the input and the depth, and not the number of parameters.",
        evidence.handled_by("activations")
        or "Recomputing blocks or splitting the batch shrinks them, where that leaves the result as it is.",
    )
