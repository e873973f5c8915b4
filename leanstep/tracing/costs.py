"""What one call costs: arithmetic, memory traffic and the scratch memory inside its kernel."""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.core.trace import Operator
from leanstep.core.trees import flat_tensors
from leanstep.tracing import quantized
from leanstep.tracing.calls import UNINITIALIZED, Call, names, size_of
from leanstep.tracing.cpu import kernels as cpu_kernels
from leanstep.tracing.cuda import scratch as cuda_scratch
from leanstep.tracing.scratch import Scratch
from leanstep.tracing.sparse import entries, is_sparse
from leanstep.tracing.target import Target

_LARGEST_CACHE = 100_000
_TENSORS_PER_LAUNCH = 48
_PRODUCTS = names(
    "mm addmm addmm_ bmm baddbmm baddbmm_ addbmm _addmm_activation _sparse_addmm",
    "mv addmv dot _grouped_mm _int_mm",
)
_CONVOLUTIONS = names("convolution convolution_backward")
_NO_KERNEL = UNINITIALIZED | names("resize_ record_stream")
_OVERWRITES = names("copy_ fill_ zero_ normal_ uniform_ bernoulli_ _foreach_zero_ _foreach_copy_")
_GATHERS = names("embedding index index_select gather take nll_loss_forward nll_loss2d_forward")
_SCATTERS = names("index_add_ index_put_ _index_put_impl_ scatter_ scatter_add_ index_copy_")
_SYNCS = names("nonzero masked_select _unique _unique2 unique_dim unique_consecutive bincount _coalesce")
_TRIALS = (
    "With cudnn.benchmark, cuDNN tries workspaces as large as the free memory on each new shape, and keeps "
    "the fastest. The peak leaves them out, since the step runs without them"
)


class Cost(NamedTuple):
    operator: Operator
    scratch: tuple[Scratch, ...]
    libraries: tuple[str, ...]  # each keeps a workspace from its first call on
    assumption: str  # says so if the scratch memory is an estimate


_caches: dict[Target, dict[Any, Cost]] = {}


def known_costs(target: Target) -> dict[Any, Cost]:
    """By the key of each call."""
    return _caches.setdefault(target, {})


def cost_of(call: Call, result: Any, target: Target) -> Cost:
    """Equal calls share one `Operator`."""
    cache = known_costs(target)
    cost = cache.get(call.key)
    if cost is None:
        if len(cache) > _LARGEST_CACHE:
            cache.clear()
        cost = cache[call.key] = _work_out(call, flat_tensors(result), target)
    return cost


def _work_out(call: Call, results: list[Tensor], target: Target) -> Cost:
    if _is_opaque(call, results):
        return Cost(Operator(call.name), (), (), "")
    if target.is_gpu and not target.is_cuda:  # no rules are known for its kernels
        return Cost(operator_of(call, results, target), (), (), "")
    if target.is_cuda:
        cuda_scratch.check_support(call, target)
    kernels = cuda_scratch if target.is_cuda else cpu_kernels
    stages = [
        stage._replace(sizes=tuple(filter(None, stage.sizes)))
        for stage in kernels.scratch_of(call, results, target)
    ]
    scratch = tuple(stage for stage in stages if stage.sizes)
    estimate = kernels.ESTIMATES.get(call.name, "") if scratch else ""
    return Cost(
        operator_of(call, results, target),
        scratch,
        cuda_scratch.libraries_of(call) if target.is_cuda else (),
        _TRIALS if target.cudnn_benchmark and call.name == "convolution" else estimate,
    )


def _is_opaque(call: Call, results: list[Tensor]) -> bool:
    return any(tensor.is_nested or tensor.is_mkldnn for tensor in (*call.tensors, *results))


def operator_of(call: Call, results: list[Tensor], target: Target) -> Operator:
    if _is_opaque(call, results):
        return Operator(call.name)
    if call.name in _NO_KERNEL:
        return Operator(call.name, kernels=0)
    flops = _flops(call, results)
    if flops and target.is_cuda:
        flops *= _slowdown(call, results)
    has_mask = call.name == "index" and any(t.dtype is torch.bool for t in call.tensors[1:])
    return Operator(
        call.name,
        kernels=_kernels(call, target),
        flops=flops,
        unit=_unit(call, target) if flops else "fp32",
        bytes_moved=int(_traffic(call, results) * (_idle_lanes(call) if target.is_cuda else 1)),
        syncs=target.is_gpu and (call.signature.reads_values or has_mask or call.name in _SYNCS),
    )


def _slowdown(call: Call, results: list[Tensor]) -> float:
    """Some arguments rule the fastest kernels out, which costs like so much more arithmetic."""
    if call.name.startswith("_scaled_dot_product"):
        if call["dropout_p"] or call.get("attn_bias") is not None:
            return 1.6
        keys, width = call["key"].shape[-2:]
        return 0.6 if "cudnn" in call.name and keys >= 2048 and width >= 128 else 1.0  # its best case
    if call.name in _PRODUCTS and not call.is_sparse and results[0].dim() > 1:
        matrices = [t for t in (*call.tensors, results[0]) if t.dim() > 1 and t.element_size() == 2]
        return 4.0 if any(max(t.stride()[-2:]) % 8 for t in matrices) else 1.0
    return 2.6 if _is_depthwise(call) else 1.0


def _is_depthwise(call: Call) -> bool:
    return call.name in _CONVOLUTIONS and call["groups"] > 1 and call["weight"].shape[1] == 1


def _idle_lanes(call: Call) -> float:
    """Some kernels cannot keep the memory busy, which costs like so much more traffic."""
    if call.name.startswith("native_layer_norm"):  # a block of threads takes each row, however short
        width = max(1, math.prod(call["normalized_shape"]))
        return max(1.0, math.sqrt(256 / width) if "backward" in call.name else 448 / width)
    if _is_depthwise(call):
        return 2.5
    if call.name in _CONVOLUTIONS:
        if call["input"].shape[1] < 8:  # as an image's channels are, which tensor cores must pad
            return 8.0
        has_bias = call["bias"] is not None if call.name == "convolution" else call["output_mask"][2]
        return 2.0 if has_bias else 1.0  # it takes a kernel of its own
    return 1.3 if call.signature.is_pointwise and not _is_vectorized(call) else 1.0


def _is_vectorized(call: Call) -> bool:
    """Operands of one shape, order and type let a pointwise kernel load several elements at once."""
    dense = (tensor for tensor in call.tensors if tensor.layout is torch.strided and tensor.dim())
    return len({(tensor.shape, tensor.stride(), tensor.dtype) for tensor in dense}) <= 1


def _kernels(call: Call, target: Target) -> int:
    first = call.args[0] if call.args else None
    if isinstance(first, list) and call.name.startswith(("_foreach", "_fused", "_amp")):
        return -(-len(first) // _TENSORS_PER_LAUNCH) if target.is_cuda else len(first)
    if call.name == "convolution_backward":
        return sum(call["output_mask"])
    if call.name.startswith("_cudnn_rnn"):
        steps = len(call["batch_sizes"]) or call["input"].shape[1 if call["batch_first"] else 0]
        return 2 * steps * call["num_layers"] * (2 if call["bidirectional"] else 1)
    return 1


def _unit(call: Call, target: Target) -> Literal["fp32", "tf32", "half"]:
    if target.is_cuda and target.capability < (8, 0) and any(t.dtype is torch.bfloat16 for t in call.tensors):
        return "fp32"  # it is emulated
    if target.is_cuda and _is_depthwise(call):
        return "fp32"  # tensor cores have no channels to sum over
    if any(t.dtype in (torch.float16, torch.bfloat16, torch.int8) for t in call.tensors):
        return "half"
    uses_cudnn = call.name.startswith(("convolution", "_cudnn_rnn"))
    tf32 = target.tf32_convolutions if uses_cudnn else target.tf32_products
    return "tf32" if tf32 and not call.is_sparse and call.tensors[0].dtype is torch.float32 else "fp32"


def _flops(call: Call, results: list[Tensor]) -> float:
    name = call.name
    if name in _PRODUCTS:
        left, right = call.args[1:3] if "add" in name else call.args[:2]
        columns = right.shape[-1] if right.dim() > 1 else 1
        if is_sparse(right):
            return 2.0 * entries(right) * left.shape[0]
        return 2.0 * (entries(left) if is_sparse(left) else left.numel()) * columns
    if name in quantized.PRODUCTS:
        return quantized.product_flops(call, results[0])
    if name == "sparse_sampled_addmm":
        return 2.0 * entries(call["self"]) * call["mat1"].shape[-1]
    if name in _CONVOLUTIONS:
        output = results[0] if name == "convolution" else call["grad_output"]
        positions = (call["input"] if call["transposed"] else output).numel()
        passes = 1 if name == "convolution" else sum(call["output_mask"][:2])
        return 2.0 * passes * positions * math.prod(call["weight"].shape[1:])
    if name.startswith("_scaled_dot_product"):
        query, key, value = call["query"], call["key"], call["value"]
        pairs = query.numel() // query.shape[-1] * key.shape[-2] * (0.5 if call["is_causal"] else 1)
        # Backward computes the scores again, and then four more products.
        return 2.0 * pairs * (query.shape[-1] + value.shape[-1]) * (2.5 if "backward" in name else 1)
    if name.startswith(("_cudnn_rnn", "mkldnn_rnn_layer")):
        weights = call["weight"] if name.startswith("_cudnn") else call.args[1:3]
        tokens = call["input"].numel() // call["input"].shape[-1]
        return 2.0 * tokens * sum(w.numel() for w in weights) * (2 if "backward" in name else 1)
    return 0.0


def _touched(tensor: Tensor) -> int:
    """Bytes behind a tensor. A broadcast dimension is read from the cache."""
    if tensor.layout is not torch.strided:
        return sum(map(size_of, _torch.dense_parts(tensor)))
    sizes = (size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
    return math.prod(sizes) * tensor.element_size()


def _traffic(call: Call, results: list[Tensor]) -> int:
    signature = call.signature
    read = 0 if signature.is_like else sum(map(_touched, call.tensors))
    if signature.is_in_place:
        written = sum(map(_touched, call.written()))
        if call.name in _SCATTERS:
            return 3 * (read - written)
        return read if signature.outs or call.name in _OVERWRITES else read + written
    written = sum(map(_touched, results))
    if call.name == "nll_loss_backward":
        return written
    return min(read, written) + written if call.name in _GATHERS else read + written
