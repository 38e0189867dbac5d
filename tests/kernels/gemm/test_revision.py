"""A stored timing must not outlive a change to any code that the GEMM kernel calls."""

import pytest
import triton.language as tl

from tilewright.kernels.gemm import formats, packed_row
from tilewright.kernels.gemm.kernel import gemm
from tilewright.kernels.gemm.revision import code_digest


@pytest.mark.parametrize(
    ("module", "name", "other"),
    [(formats, "_nf4", formats._mxfp4), (packed_row, "line_sums", packed_row.halved), (packed_row, "CARRIED", 2)],
    ids=["decoding", "function", "constant"],
)
def test_it_follows_what_is_reached_through_a_module(monkeypatch, module, name, other):
    before = code_digest(gemm)
    monkeypatch.setattr(module, name, tl.constexpr(other) if type(other) is int else other)
    assert code_digest(gemm) != before
