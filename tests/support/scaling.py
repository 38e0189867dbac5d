"""The launch code that the tests of `kernel_op` wrap."""

import torch
import triton
import triton.language as tl

import tilewright as tw


@triton.jit
def scale_kernel(x, out, n, factor, BLOCK: tl.constexpr = 64):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) * factor, i < n)


def scaled(x, factor):
    out = torch.empty_like(x)
    scale_kernel[(1,)](x, out, x.numel(), factor)
    return out


def path():
    """How the calls since the last report were run."""
    report = tw.report(reset=True)
    return ["replayed"] * sum(report.ran.values()) + [why for why_not in report.reasons.values() for why in why_not]
