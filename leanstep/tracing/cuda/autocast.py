"""CUDA's autocast rules, applied to CPU tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.core.trees import flat_tensors
from leanstep.tracing.calls import mapped, names, signature_of

# CPU autocast treats these as CUDA's does, so its own kernels and weight cache serve.
SHARED = names(
    "_convolution.deprecated conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input",
    "conv_transpose3d.input prelu addmm matmul mm linalg_vecdot linear addbmm baddbmm bmm",
    "scaled_dot_product_attention poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d",
    "hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss",
    "multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss",
    "binary_cross_entropy_with_logits cdist",
)
LOWERED = names(
    "_convolution convolution cudnn_convolution cudnn_convolution_transpose addmv addr einsum mv",
    "chain_matmul linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell",
    "rnn_tanh_cell rnn_relu_cell _scaled_dot_product_flash_attention",
)
FULL_INPUTS = names(
    "acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar",
    "pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm",
    "frobenius_norm.dim nuclear_norm nuclear_norm.dim cosine_similarity dist pdist renorm logsumexp",
    "upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d _upsample_nearest_exact2d",
    "upsample_nearest3d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d",
    "_upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa norm.Scalar",
    "norm.ScalarOpt_dim linalg_matrix_sqrth",
)
FULL_RESULT = names(
    "prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm linalg_matrix_norm",
    "linalg_matrix_norm.str_ord sum sum.dim_IntList",
)
WIDEST = names(
    "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add",
)
REFUSED = frozenset({"binary_cross_entropy"})

Kernel = Callable[..., Any]


def is_eligible(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype is not torch.float64


def cast(value: Any, dtype: torch.dtype) -> Any:
    return mapped(lambda tensor: tensor.to(dtype) if is_eligible(tensor) else tensor, value)


def _lower(args: tuple[Any, ...]) -> torch.dtype:
    return torch.get_autocast_dtype("cpu")


def _full(args: tuple[Any, ...]) -> torch.dtype:
    return torch.float32


def _widest(args: tuple[Any, ...]) -> torch.dtype:
    return torch.float32 if any(t.dtype is torch.float32 for t in flat_tensors(args)) else _lower(args)


def _casting(operator: Any, choose: Callable[[tuple[Any, ...]], torch.dtype]) -> Kernel:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with _torch.no_function_modes(), _torch.below_autocast():
            return operator(*cast(args, choose(args)), **kwargs)

    return kernel


def _with_full_result(operator: Any) -> Kernel:
    position = signature_of(operator).positions["dtype"]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with _torch.no_function_modes(), _torch.below_autocast():
            if is_eligible(args[0]) and len(args) <= position and kwargs.get("dtype") is None:
                kwargs["dtype"] = torch.float32
            return operator(*args, **kwargs)

    return kernel


def _refuse(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        "binary_cross_entropy and BCELoss are unsafe to autocast, and CUDA refuses them. "
        "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss, without the sigmoid."
    )


def _sparse_addmm(*args: Any, **kwargs: Any) -> Tensor:
    matrix = args[1]
    if matrix.layout is torch.sparse_csr and matrix.requires_grad and matrix.dtype is torch.float32:
        raise RuntimeError("Under autocast, CUDA cannot differentiate torch.sparse.mm: the dtypes differ.")
    return _casting(_torch.aten._sparse_addmm.default, _lower)(*args, **kwargs)


@functools.cache
def autocast_kernels() -> dict[str, Kernel | None]:
    """What to install at the CPU's autocast key. Lists follow the torch that is installed."""
    on_cuda, on_cpu = _torch.registered_at("AutocastCUDA"), _torch.registered_at("AutocastCPU")
    kernels: dict[str, Kernel | None] = dict.fromkeys(on_cpu - on_cuda)
    for listed, choose in ((LOWERED, _lower), (FULL_INPUTS, _full), (WIDEST, _widest)):
        kernels |= {name: _casting(_torch.find_operator(name), choose) for name in listed & on_cuda}
    kernels |= {name: _with_full_result(_torch.find_operator(name)) for name in FULL_RESULT & on_cuda}
    # This one is not listed, but calls addmm while autocast is still on.
    kernels["_sparse_addmm"] = _sparse_addmm
    return kernels | dict.fromkeys(REFUSED, _refuse)
