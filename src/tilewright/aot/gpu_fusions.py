"""Makes a dry run call the fused operators that PyTorch uses on a GPU, and would decompose on meta tensors."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from tilewright.compat import below_autograd
from tilewright.core.dtypes import HALVES, compute_dtype
from tilewright.core.layout import suggests_channels_last
from tilewright.core.spec import spec_of
from tilewright.kernels.random.planning import matches_pytorch
from tilewright.targets import Target

aten = torch.ops.aten


class GpuFusions(TorchFunctionMode):
    def __init__(self, target: Target) -> None:
        super().__init__()
        self._has_cudnn = target.backend == "cuda"
        self._draws_as_pytorch = matches_pytorch(target)
        self._prefers_cudnn = self._has_cudnn and target.arch in (90, 100)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (F.rms_norm, torch.rms_norm):
            return _rms_norm(*args, **kwargs or {})
        if function is F.scaled_dot_product_attention:
            return _attention(self._prefers_cudnn, *args, **kwargs or {})
        if function is F.dropout:
            return _dropout(*args, **kwargs or {})
        if function is F.batch_norm and self._has_cudnn:
            return _batch_norm(*args, **kwargs or {})
        if function in (torch.multinomial, torch.Tensor.multinomial) and not self._draws_as_pytorch:
            _race_exponentials(*args[:1] or [kwargs["input"]])
        # Below autograd, the operator reaches the dispatch mode without being decomposed.
        fused = function in (torch._fused_rms_norm, aten._fused_rms_norm, aten._fused_rms_norm.default)
        with below_autograd() if fused else nullcontext():
            return function(*args, **kwargs or {})


def _race_exponentials(probabilities: torch.Tensor) -> None:
    """The operators that PyTorch's kernel for `multinomial` calls, where fast mode leaves the call to it."""
    _ = (probabilities.max() < torch.inf) & (probabilities.min() >= 0), ~(probabilities.sum(-1) == 0).sum().bool()
    noise = torch.empty_like(probabilities)
    chosen = probabilities.new_empty((*probabilities.shape[:-1], 1), dtype=torch.int64)
    torch.argmax(torch.div(probabilities, noise, out=noise), -1, keepdim=True, out=chosen)


def _dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
    is_fused = training and 0 < p < 1 and not inplace and input.numel() > 0
    return torch.native_dropout(input, p, True)[0] if is_fused else F.dropout(input, p, training, inplace)


def _batch_norm(
    input: torch.Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    """Chooses cuDNN's operator as PyTorch does for common inputs. In inference it saves nothing, and the other does."""
    is_affine = weight is not None and bias is not None and weight.dtype is compute_dtype(input.dtype)
    if not (torch.backends.cudnn.enabled and is_affine and input.ndim > 2 and input.dtype is not torch.bfloat16):
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    channels_last = torch.channels_last if input.ndim == 4 else torch.channels_last_3d
    is_channels_last = suggests_channels_last(spec_of(input))
    dense = input.contiguous(memory_format=channels_last if is_channels_last else torch.contiguous_format)
    return torch.cudnn_batch_norm(dense, weight, bias, running_mean, running_var, training, momentum, eps)[0]


def _rms_norm(input: torch.Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> torch.Tensor:
    if isinstance(weight, torch.Tensor) and weight.dtype is not input.dtype:
        return torch.rms_norm(input, normalized_shape, weight, eps)
    return _FusedRmsNorm.apply(input, normalized_shape, weight, eps)


class _FusedRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, shape: Any, weight: Any, eps: Any) -> torch.Tensor:
        with below_autograd():
            result, rstd = torch._fused_rms_norm(x, shape, weight, eps)
        ctx.save_for_backward(x, rstd, weight)
        ctx.shape = shape
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, rstd, weight = ctx.saved_tensors
        grad_x, grad_weight = aten._fused_rms_norm_backward(grad, x, ctx.shape, rstd, weight, ctx.needs_input_grad[::2])
        return grad_x, None, grad_weight, None


def _attention(
    prefers_cudnn: bool,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Chooses the SDPA back end as PyTorch does for common inputs. Its rules for rare ones change with each version."""
    inputs, mask, options = (query, key, value), attn_mask, (dropout_p, is_causal)
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0.0, torch.scalar_tensor(-torch.inf, dtype=query.dtype))
    needs_lse = torch.is_grad_enabled() and any([x.requires_grad for x in inputs])
    prefers_cudnn &= mask is None or not mask.requires_grad  # cuDNN has no gradient for a learned bias, such as T5's
    if all([x.ndim == 4 and x.stride(3) == 1 and x.shape[3] % 8 == 0 for x in inputs]):
        if query.dtype in HALVES and prefers_cudnn and query.shape[3] <= 128 and key.shape[2] > 1:
            return aten._scaled_dot_product_cudnn_attention(*inputs, mask, needs_lse, *options, scale=scale)[0]
        if query.dtype in HALVES and mask is None and (not is_causal or query.shape[2] == key.shape[2]):
            return aten._scaled_dot_product_flash_attention(*inputs, *options, scale=scale)[0]
        if query.dtype is not torch.float64 and query.shape[1] == key.shape[1]:
            return aten._scaled_dot_product_efficient_attention(*inputs, mask, needs_lse, *options, scale=scale)[0]
    return F.scaled_dot_product_attention(*inputs, attn_mask, *options, scale=scale, enable_gqa=enable_gqa)
