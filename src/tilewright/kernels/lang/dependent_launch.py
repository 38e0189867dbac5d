"""Programmatic dependent launch (PDL): a kernel may start before the one ahead of it in the stream has ended.

Such a launch costs the host a fifth less, because the driver queues no barrier before it. A kernel asks for it by
having a last parameter `PDL`, which is filled in from `Launch.pdl`.
"""

from __future__ import annotations

from contextlib import suppress

import triton
import triton.language as tl

with suppress(ImportError):  # a Triton without NVIDIA's back end lacks these, and its targets' PDL is always "off"
    from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def release_successor(PDL: tl.constexpr) -> None:
    """Lets the next kernel start. A kernel calls this itself only if it has work to do before its wait."""
    if PDL == "early":
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor, BYTES: tl.constexpr, PDL: tl.constexpr) -> None:
    """Starts to bring so many aligned bytes from each pointer into L2. Every chip with dependent launch can."""
    if PDL != "off":
        size = tl.full(pointers.shape, BYTES, tl.int32)
        instruction: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2;"
        tl.inline_asm_elementwise(instruction, "=r,l,r", [pointers.to(tl.int64), size], tl.int32, False, 1)


@triton.jit
def wait_for_predecessor(PDL: tl.constexpr) -> None:
    """Must come before the first write, and before the first read of anything that an earlier kernel may write."""
    release_successor(PDL)
    if PDL != "off":
        gdc_wait()
    if PDL == "release":
        gdc_launch_dependents()
