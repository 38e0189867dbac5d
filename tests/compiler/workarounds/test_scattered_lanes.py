"""A reduction that Triton 3.6 compiles wrongly is refused, and the product that once met it no longer does."""

import pytest
import torch
import triton
import triton.language as tl
from support import randn, tensor

import tilewright as tw
from tilewright.compiler.build import compile_variant
from tilewright.compiler.variant import Variant
from tilewright.compiler.workarounds import scattered_lanes
from tilewright.compiler.workarounds.scattered_lanes import has_scattered_lanes
from tilewright.core import Launch, Spec
from tilewright.targets import SM90

pytestmark = pytest.mark.quick


@triton.jit
def sums_of_a_narrow_product(x, out, WIDTH: tl.constexpr):
    depth = tl.arange(0, 16)
    left = tl.load(x + depth[:, None] * 16 + depth[None, :])
    right = tl.load(x + depth[:, None] * 16 + tl.arange(0, WIDTH)[None, :])
    tl.store(out + tl.arange(0, 4), tl.sum(tl.dot(left, right).reshape(4, 4 * WIDTH), 1))


def compiled(width):
    x, out = (Spec(slot, dtype, (256,), (1,), True, True) for slot, dtype in enumerate((torch.bfloat16, torch.float32)))
    return compile_variant(Variant(Launch(sums_of_a_narrow_product, (1,), (x, out), {"WIDTH": width}, 1)), SM90)


def test_only_such_a_reduction_is_refused(monkeypatch):
    monkeypatch.setattr(scattered_lanes, "_IS_AFFECTED", True)
    assert not has_scattered_lanes(compiled(8).asm["ttgir"])
    with pytest.raises(RuntimeError, match="lanes that are not neighbours"):
        compiled(4)


def test_one_packed_row_on_the_tensor_cores_has_none():
    def product(x, values, scales, ends):
        return tw.matmul(x, tw.moe.BlockFP8(values, scales), groups=ends, block_m=1, block_n=4, block_k=512)

    w = tw.moe.BlockFP8.quantize(randn(1, 16, 512))
    kernel = tw.compile(product, randn(1, 512, dtype=torch.bfloat16), *w, tensor([1]), target="sm90")[-1]
    assert kernel.matrix_instruction and not has_scattered_lanes(kernel.stages["ttgir"])
