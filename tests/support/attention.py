"""Inputs for attention, and its comparison with the formula."""

import torch

from support import DEVICE, randn


def heads(batch, count, length, depth, dtype=torch.bfloat16):
    """Laid out as a projection leaves them."""
    return randn(batch, length, count, depth, dtype=dtype).transpose(1, 2)


def inputs(queries, keys, depth=32, batch=1, count=2, key_heads=1, dtype=torch.bfloat16, value_depth=None):
    sizes = ((count, queries, depth), (key_heads, keys, depth), (key_heads, keys, value_depth or depth))
    return [heads(batch, *size, dtype) for size in sizes]


def left_padded(lengths, queries, keys):
    """The causal mask of a batch whose sequences end together."""
    key, query = torch.arange(keys, device=DEVICE), torch.arange(keys - queries, keys, device=DEVICE)[:, None]
    starts = keys - torch.tensor(lengths, device=DEVICE)
    return (key <= query) & (key >= starts[:, None, None, None])


def with_gradients(function, *tensors, **options):
    """The result, and the gradient of each tensor and of any sinks."""
    leaves = [x.detach().requires_grad_() for x in tensors[:3]]
    if options.get("sinks") is not None:
        options["sinks"] = options["sinks"].detach().requires_grad_()
        leaves.append(options["sinks"])
    out = function(*leaves[:3], *tensors[3:], **options)
    grad = (torch.arange(out.numel(), device=out.device) % 11 / 4 - 1.25).view(out.shape).to(out.dtype)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad)]


def assert_as_exact(ours, stock, exact):
    for name, got, baseline, wanted in zip(("out", "q", "k", "v", "sinks"), ours, stock, exact):
        assert (got.shape, got.dtype) == (baseline.shape, baseline.dtype), name
        if got.numel():
            error, allowed = ((x.double() - wanted).abs().max() for x in (got, baseline))
            rounding = torch.finfo(ours[0].dtype).eps * max(wanted.abs().max(), 1)
            assert error <= 2 * allowed + rounding * (4 if got.dtype is torch.float32 else 1), (name, error, allowed)
