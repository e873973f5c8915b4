"""Composite operators that choose a different kernel on CUDA than on the CPU."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from leanstep import _torch
from leanstep._torch import aten, run_composite
from leanstep.core import tracer
from leanstep.tracing.cuda.attention import attend
from leanstep.tracing.cuda.autocast import autocast_kernels, cast
from leanstep.tracing.patching import intercepted, patched_in_thread
from leanstep.tracing.scratch import layout_of
from leanstep.tracing.target import Target

_RNN_MODES = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}


def _dropout(source: Tensor, probability: float, train: bool) -> Tensor:
    """CUDA keeps a mask of one byte per element, where the CPU keeps floats."""
    if train and 0 < probability < 1 and source.numel():
        return aten.native_dropout(source, probability, train)[0]
    return run_composite(aten.dropout.default, source, probability, train)


def _rms_norm(
    source: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    if weight is not None and weight.dtype != source.dtype:
        return run_composite(aten._fused_rms_norm.default, source, shape, weight, eps)[0]
    return aten._fused_rms_norm(source, shape, weight, eps)[0]


def _only_on_cuda(*args: Any) -> None:
    raise NotImplementedError


def _softmax(fused: Any, plain: Any, source: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """From fp16, though not from bf16, CUDA gives fp32 without a converted copy of the input."""
    if source.dtype is torch.float16 and dtype is torch.float32:
        return fused(source, dim, True)
    return run_composite(plain, source, dim, dtype)


def _batch_norm(
    source: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, train: bool, *rest: Any
) -> Tensor:
    """cuDNN takes, and so keeps, a dense copy of a strided input."""
    momentum, eps, cudnn_enabled = rest
    has_all = weight is not None and bias is not None and (train or mean is not None)
    if not (
        cudnn_enabled
        and has_all
        and source.dim() > 2
        and source.numel()
        and source.dtype is not torch.bfloat16
    ):
        return run_composite(aten.batch_norm.default, source, weight, bias, mean, variance, train, *rest)
    dense = source.contiguous(memory_format=layout_of(source))
    return aten.cudnn_batch_norm(dense, weight, bias, mean, variance, train, momentum, eps)[0]


def _group_norm(source: Tensor, *rest: Any) -> Tensor:
    """CUDA has no kernel for channels last."""
    return run_composite(aten.group_norm.default, source.contiguous(), *rest)


def _max_pool1d(*args: Any) -> Tensor:
    return aten.max_pool1d_with_indices(*args)[0]


def _lstm_cell(
    source: Tensor, state: list[Tensor], w_ih: Tensor, w_hh: Tensor, *biases: Any
) -> tuple[Tensor, ...]:
    return aten._thnn_fused_lstm_cell(source @ w_ih.t(), state[0] @ w_hh.t(), state[1], *biases)[:2]


def _gru_cell(source: Tensor, state: Tensor, w_ih: Tensor, w_hh: Tensor, *biases: Any) -> Tensor:
    return aten._thnn_fused_gru_cell(source @ w_ih.t(), state @ w_hh.t(), state, *biases)[0]


def _rnn(mode: int, is_packed: bool, source: Tensor, *args: Any) -> tuple[Tensor, ...]:
    if is_packed:
        sizes, state, weights, has_biases, layers, dropout, train, bidirectional = args
        batch_sizes, batch_first = sizes.tolist(), False
    else:
        state, weights, has_biases, layers, dropout, train, bidirectional, batch_first = args
        batch_sizes = []
    hidden, cell = state if isinstance(state, list | tuple) else (state, None)
    width = (hidden if cell is None else cell).shape[-1]
    projection = hidden.shape[-1] if hidden.shape[-1] != width else 0
    per_layer = 2 + 2 * has_biases + bool(projection)
    if torch.is_autocast_enabled("cpu") and source.dtype is not torch.float64:
        # cuDNN's recurrent layers go to fp16 whatever autocast's dtype is.
        source, hidden, cell, weights = cast((source, hidden, cell, weights), torch.float16)
    output, last, last_cell, *_ = aten._cudnn_rnn(
        source, weights, per_layer, None, hidden, cell, mode, width, projection, layers,
        batch_first, dropout, train, bidirectional, batch_sizes, None,
    )  # fmt: skip
    return (output, last) if cell is None else (output, last, last_cell)


def _when_simulating(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """The dispatcher is shared with threads that train on the CPU meanwhile."""
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(aten, packet), overload or "default")

    def run(*args: Any, **kwargs: Any) -> Any:
        with _torch.no_function_modes():
            return kernel(*args, **kwargs) if tracer.simulated() else run_composite(operator, *args, **kwargs)

    return run


@functools.cache
def _composite_kernels(target: Target) -> dict[str, Callable[..., Any]]:
    kernels: dict[str, Callable[..., Any]] = {
        "dropout": _dropout,
        "rms_norm": _rms_norm,
        "softmax.int": functools.partial(_softmax, aten._softmax, aten.softmax.int),
        "log_softmax.int": functools.partial(_softmax, aten._log_softmax, aten.log_softmax.int),
        "batch_norm": _batch_norm,
        "group_norm": _group_norm,
        "max_pool1d": _max_pool1d,
        "lstm_cell": _lstm_cell,
        "gru_cell": _gru_cell,
        "scaled_dot_product_attention": functools.partial(attend, target),
    }
    for name, mode in _RNN_MODES.items() if target.cudnn else ():
        kernels[f"{name}.input"] = functools.partial(_rnn, mode, False)
        kernels[f"{name}.data"] = functools.partial(_rnn, mode, True)
    return {name: _when_simulating(name, kernel) for name, kernel in kernels.items()}


def _also_the_cpu(devices: Callable[..., list[str]], *args: Any, **kwargs: Any) -> list[str]:
    return [*devices(*args, **kwargs), "cpu"]


@contextmanager
def cuda_kernels(target: Target) -> Iterator[None]:
    """Install CUDA's choices in the dispatcher, where they also reach torch's layers and recomputation."""
    with (
        intercepted((*place, _also_the_cpu) for place in _torch.capturable_checks()),
        _torch.kernels_replaced("AutocastCPU", autocast_kernels()),
        # With a kernel of its own, this one keeps its fused derivative.
        _torch.kernels_replaced("CPU", {"_fused_rms_norm": _only_on_cuda}),
        _torch.kernels_replaced("AutogradCPU", _composite_kernels(target)),
        patched_in_thread(*_torch.FOREACH_DEVICES, lambda: ["cuda", "cpu"]),
    ):
        yield
