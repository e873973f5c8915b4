"""Which attention kernel CUDA picks. The fused ones never hold the S x S scores; "math" does."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from leanstep._torch import aten, attention_kernel
from leanstep.tracing.target import Target

Backend = Literal["cudnn", "flash", "efficient", "math"]
_HALF = (torch.float16, torch.bfloat16)
_ALIGNMENT = 8


class Attention(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    dropout: float = 0.0
    is_causal: bool = False
    enable_gqa: bool = False

    @property
    def needs_grad(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self[:3])

    @property
    def mask_needs_grad(self) -> bool:
        return self.mask is not None and self.mask.requires_grad


def torch_release() -> str:
    """The torch whose rules apply."""
    return torch.__version__


def _groups_in_every_kernel() -> bool:
    """Whether the efficient kernel takes grouped queries too, and each takes one head of keys unasked."""
    return tuple(map(int, torch_release().split(".")[:2])) >= (2, 14)


def _suits_fused_kernels(call: Attention, *, grouped_queries: bool) -> bool:
    query, key, value = tensors = call[:3]
    if any(t.dim() != 4 or t.shape[0] != query.shape[0] or not t.shape[2] for t in tensors):
        return False
    if key.shape[1] != value.shape[1]:
        return False
    is_grouped = call.enable_gqa or (key.shape[1] == 1 and _groups_in_every_kernel())
    return query.shape[1] == key.shape[1] or (grouped_queries and is_grouped)


def _rows_are_dense(call: Attention) -> bool:
    return all(t is None or t.stride(-1) == 1 for t in call[:4])


def _flash_can(call: Attention, capability: tuple[int, int]) -> bool:
    width = call.query.shape[-1]
    if capability < (8, 0) or call.query.dtype not in _HALF or call.mask is not None:
        return False
    if not _suits_fused_kernels(call, grouped_queries=True) or not (_rows_are_dense(call) or width == 1):
        return False
    if width != call.value.shape[-1] or width > 256:
        return False
    has_little_shared_memory = (8, 6) <= capability <= (8, 9) or capability[0] == 12
    if (
        has_little_shared_memory
        and call.needs_grad
        and (192 < width <= 224 or (width > 224 and call.dropout))
    ):
        return False
    return not call.is_causal or call.query.shape[2] == call.key.shape[2]


def _efficient_can(call: Attention, capability: tuple[int, int]) -> bool:
    dtype = call.query.dtype
    if dtype is torch.float64 or (dtype is torch.bfloat16 and capability < (8, 0)):
        return False
    if not _suits_fused_kernels(call, grouped_queries=_groups_in_every_kernel()) or not _rows_are_dense(call):
        return False
    uses_tensor_cores = capability >= ((7, 0) if dtype in _HALF else (8, 0))
    alignment = 16 // dtype.itemsize if uses_tensor_cores else 1
    return call.query.shape[-1] % alignment == 0 and call.value.shape[-1] % alignment == 0


def _cudnn_can(call: Attention, capability: tuple[int, int]) -> bool:
    if capability < (8, 0) or call.query.dtype not in _HALF or call.mask_needs_grad:
        return False
    if not _suits_fused_kernels(call, grouped_queries=True) or not _rows_are_dense(call):
        return False
    if torch.are_deterministic_algorithms_enabled() or call.key.shape[2] == 1:
        return False
    if call.query.shape[2] == 1 and call.dropout:
        return False
    if call.mask is not None and call.mask.dim() == 3:
        return False
    widest = 256 if capability == (9, 0) else 128
    return all(t.shape[-1] % 8 == 0 and t.shape[-1] <= widest for t in (call.query, call.value))


def choose_backend(call: Attention, capability: tuple[int, int], *, has_flash: bool = True) -> Backend:
    """The kernel that torch would pick on a card that is absent."""
    switches = torch.backends.cuda
    cudnn = switches.cudnn_sdp_enabled() and _cudnn_can(call, capability)
    if cudnn and capability in ((9, 0), (10, 0)):
        return "cudnn"
    if has_flash and switches.flash_sdp_enabled() and _flash_can(call, capability):
        return "flash"
    if switches.mem_efficient_sdp_enabled() and _efficient_can(call, capability):
        return "efficient"
    if switches.math_sdp_enabled():
        return "math"
    if cudnn:
        return "cudnn"
    raise RuntimeError("No available kernel for scaled_dot_product_attention among those enabled.")


def _padded(tensor: Tensor) -> Tensor:
    missing = -tensor.shape[-1] % _ALIGNMENT
    return functional.pad(tensor, (0, missing)) if missing else tensor


def _aligned_mask(mask: Tensor, query: Tensor, key: Tensor) -> Tensor:
    if any(step % _ALIGNMENT for step in mask.stride()[:-1]):
        width = mask.shape[-1]
        mask = functional.pad(mask, (0, _ALIGNMENT - width % _ALIGNMENT))[..., :width]
    return mask.expand(*query.shape[:3], key.shape[2])


def attend(
    target: Target,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("Expected query, key, and value to have the same dtype.")
    call = Attention(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
    backend: str
    if target.card is None:
        backend = choose_backend(call, target.capability, has_flash=target.has_flash)
    else:
        backend = attention_kernel(target.card, *call[:6], enable_gqa=enable_gqa)
    mask = attn_mask
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0.0, torch.scalar_tensor(-torch.inf, dtype=query.dtype))
    if backend == "cudnn":
        return aten._scaled_dot_product_cudnn_attention(
            query, key, value, mask, call.needs_grad, dropout_p, is_causal, False, scale=scale
        )[0]
    if backend == "flash":
        padded = map(_padded, (query, key, value))
        output = aten._scaled_dot_product_flash_attention(*padded, dropout_p, is_causal, False, scale=scale)[
            0
        ]
        return output if output.shape[-1] == query.shape[-1] else output[..., : query.shape[-1]]
    if backend == "efficient":
        mask = None if mask is None else _aligned_mask(mask, query, key)
        return aten._scaled_dot_product_efficient_attention(
            query,
            key,
            value,
            mask,
            call.needs_grad or call.mask_needs_grad,
            dropout_p,
            is_causal,
            scale=scale,
        )[0]
    return aten._scaled_dot_product_attention_math(
        query, key, value, mask, dropout_p, is_causal, None, scale=scale, enable_gqa=enable_gqa
    )[0]
