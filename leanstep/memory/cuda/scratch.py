"""What CUDA kernels and libraries allocate besides their results."""

from torch import Tensor

from leanstep.memory.calls import Call, size_of
from leanstep.memory.scratch import Scratch
from leanstep.memory.target import Target
from leanstep.units import KIB, MIB

_USES_CUBLAS = {
    "mm",
    "addmm",
    "addmm_",
    "bmm",
    "baddbmm",
    "baddbmm_",
    "addbmm",
    "mv",
    "addmv",
    "dot",
    "_addmm_activation",
    "_grouped_mm",
}


def libraries_of(call: Call, target: Target) -> tuple[str, ...]:
    if call.name not in _USES_CUBLAS or call.is_sparse:
        return ()
    adds_bias = call.name in ("addmm", "_addmm_activation") and call.args[0].dim() == 1
    return ("cuBLAS", "cuBLASLt") if adds_bias else ("cuBLAS",)


def workspace_bytes(library: str, target: Target) -> int:
    if library == "cuBLASLt":
        return MIB
    return 32 * MIB if target.capability[0] in (9, 10, 12) else 8 * MIB + 128 * KIB


def scratch_of(call: Call, results: list[Tensor], target: Target) -> list[Scratch]:
    if call.name == "convolution":
        return [Scratch((size_of(call["input"]) + size_of(results[0]),), optional=True)]
    if call.name == "convolution_backward":
        return [Scratch((size_of(call["input"]) + size_of(call["grad_output"]),), optional=True)]
    return []
