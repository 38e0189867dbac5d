"""aten::_grouped_mm against PyTorch's."""

import pytest
import torch
from support import ON_GPU, current_device, ours, randn, served, tensor
from support.compare import in_float64
from support.products import assert_product

import tilewright as tw

SCALE = 8 if ON_GPU else 1
G, M, N, K = 4, 48 * SCALE, 40 * SCALE, 56 * SCALE
# The operands' shapes, and the length of the ragged side.
FORMS = {
    "rows": ((M, K), (G, K, N), M),
    "columns": ((G, M, K), (K, N), N),
    "depth": ((M, K), (K, N), K),
    "batch": ((G, M, K), (G, K, N), None),
}


def operands(form, dtype, by_columns=(False, True)):
    *shapes, length = FORMS[form]
    x, w = [randn(*shape, dtype=dtype) for shape in shapes]
    x, w = [t.mT.contiguous().mT if flipped else t for t, flipped in zip((x, w), by_columns)]
    return x, w, length and tensor([8, 8, 32, length], torch.int32)


def by_loop(x, w, ends):
    if ends is None:
        return x @ w
    spans = list(map(slice, [0, *ends.tolist()], ends.tolist()))
    if x.ndim == w.ndim:
        return torch.stack([x[:, span] @ w[span] for span in spans])
    if x.ndim == 2:
        return torch.cat([x[span] @ matrix for span, matrix in zip(spans, w)])
    return torch.cat([matrix @ w[:, span] for span, matrix in zip(spans, x)], 1)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("dtype", "by_columns"),
    [
        pytest.param(torch.bfloat16, (False, True), marks=pytest.mark.quick),
        (torch.float16, (True, False)),
        (torch.float32, (False, False)),
    ],
)
def test_every_form(form, dtype, by_columns):
    args = operands(form, dtype, by_columns)
    assert_product(served(torch._grouped_mm, *args), by_loop(*args), by_loop(*in_float64(args)))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_on_the_persistent_kernel(form):
    if not current_device().target.has_tma:
        pytest.skip("needs TMA")
    args = operands(form, torch.bfloat16)
    with tw.gemm.constraints(realign=True):
        assert_product(served(torch._grouped_mm, *args), by_loop(*args), by_loop(*in_float64(args)))


def test_rows_are_padded_as_pytorch_pads_them():
    args = randn(16, 8), randn(2, 5, 8).mT, tensor([3, 16], torch.int32)
    assert_product(served(torch._grouped_mm, *args), torch._grouped_mm(*args), by_loop(*in_float64(args)))


def test_gradients():
    def gradients(function, x, w, ends, grad):
        leaves = x.detach().requires_grad_(), w.detach().requires_grad_()
        return torch.autograd.grad(function(*leaves, ends), leaves, grad)

    args = *operands("rows", torch.float32), randn(M, N)
    stock, exact = gradients(torch._grouped_mm, *args), gradients(by_loop, *in_float64(args))
    assert_product(served(gradients, torch._grouped_mm, *args), stock, exact)


REFUSED = {
    "float64": lambda x, w, ends: (x.double(), w.double(), ends),
    "no offsets": lambda x, w, ends: (x, w),
    "needless offsets": lambda x, w, ends: (w.mT, w, ends),
    "int64 offsets": lambda x, w, ends: (x, w, ends.long()),
    "too few offsets": lambda x, w, ends: (x, w, ends[:2]),
    "a bias": lambda x, w, ends: (x, w, ends, randn(G, N)),
    "another result dtype": lambda x, w, ends: (x, w, ends, None, torch.float16),
    "another depth": lambda x, w, ends: (x[:, :8], w, ends),
    "odd strides": lambda x, w, ends: (randn(M, K + 1)[:, :K], w, ends),
    "a vector": lambda x, w, ends: (x[0], w, ends),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_pytorch_refuses_is_declined(case):
    args = REFUSED[case](*operands("rows", torch.float32))
    with ours(), pytest.raises(RuntimeError):
        torch._grouped_mm(*args)
    assert tw.report().declined
