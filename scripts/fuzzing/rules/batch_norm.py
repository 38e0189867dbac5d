"""Arguments of batch norm, under each of its names."""

from __future__ import annotations

import torch

from fuzzing.draw import Draw
from fuzzing.rules import Arguments, rule
from tilewright.core.dtypes import compute_dtype

_NATIVE = ("native_batch_norm", "_native_batch_norm_legit", "native_batch_norm_backward")
_WITH_RESERVE = ("_batch_norm_with_update", "batch_norm_backward")
_LIBRARIES = ("cudnn_batch_norm", "cudnn_batch_norm_backward", "miopen_batch_norm", "miopen_batch_norm_backward")


@rule(*_NATIVE, *_WITH_RESERVE, *_LIBRARIES)
def _batch_norm(d: Draw) -> Arguments:
    family, shape, dtype = d.pair.family, d.shape(least_rank=2, least=2), d.dtype()
    x, grad = d.view("input", shape, dtype, spread=3, shared=False), d.view("grad", shape, dtype, shared=False)
    overload, wide = d.overload, compute_dtype(dtype)
    if d.device == "cpu" and overload.endswith("out"):  # PyTorch's CPU kernel reads `save_mean` if the input is strided
        x = x.contiguous()
    if d.device != "cpu" and family not in _NATIVE:  # cuDNN's kernels fault on an unaligned tensor
        x, grad = x.clone(), grad.clone()
    vector_dtype = wide if family in _LIBRARIES else d.pick("parameters' dtype", (wide, dtype), costly=True)
    names = ("weight", "bias", "running_mean")
    vectors: Arguments = {name: d.random(name, shape[1:2], vector_dtype) for name in names}
    vectors["running_var"] = d.random("running_var", shape[1:2], vector_dtype).abs()
    affine = family not in _NATIVE or d.pick("affine", (True, False), costly=True)
    if not affine:
        vectors |= {"weight": None, "bias": None}

    variance, mean = torch.var_mean(x.double(), [0, *range(2, len(shape))], correction=0)
    saved_dtype = vector_dtype if d.device == "cpu" else wide
    rstd = (variance + 0.1).rsqrt().to(saved_dtype)
    saved = {"save_mean": mean.to(saved_dtype), "save_invstd": rstd, "save_var": rstd}
    has_no_statistics = "no_stats" in overload  # PyTorch's CPU kernel would crash in inference
    training = has_no_statistics or d.pick("training", (True, False), costly=True, usually=0.5)
    mask = d.pick("gradients", ([True, affine, affine], [True, False, False], [False, affine, affine]), costly=True)
    options = {"output_mask": mask, "eps": 0.1, "epsilon": 0.1, "momentum": 0.25, "exponential_average_factor": 0.25}
    options |= dict.fromkeys(("training", "train", "update"), training)
    options |= dict.fromkeys(("reserve", "reserveSpace"), x.new_empty(0, dtype=torch.uint8))
    return vectors | saved | options | {"input": x, "grad_out": grad, "grad_output": grad}
