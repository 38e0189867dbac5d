import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, randn
from support.compare import assert_agrees, in_float64

import tilewright as tw
from tilewright.operators.projections import project


def check(reference, x, weights, addends, gate=None, head_size=0):
    actual = project(x, weights, addends, gate, head_size)
    assert tw.report().ran == {"tilewright::project": 1}
    assert_agrees(actual, reference(x, weights, addends), reference(*in_float64((x, weights, addends))), overall=True)


def linears(x, weights, addends):
    return [F.linear(x, w) + (0 if addend is None else addend) for w, addend in zip(weights, addends)]


@pytest.fixture(params=[(1, 1), (3, 2)], ids=["one row", "rows that do not fold"])
def x(request):
    return randn(*request.param[::-1], 72, dtype=torch.bfloat16).transpose(0, 1)


def weights(*widths):
    return [randn(width, 72, dtype=torch.bfloat16) for width in widths]


def test_heads_with_and_without_a_bias(x):
    def reference(*args):
        return [y.unflatten(-1, (-1, 8)) for y in linears(*args)]

    check(reference, x, weights(32, 8), [None, randn(8, dtype=x.dtype)], head_size=8)


def test_a_residual(x):
    check(linears, x, weights(24), [randn(*x.shape[:2], 24, dtype=x.dtype)])


def test_a_gate_of_two_separate_weights(x):
    def reference(*args):
        gate, up = linears(*args)
        return [F.silu(gate) * up]

    check(reference, x, weights(40, 40), [randn(40, dtype=x.dtype), None], gate="swiglu")


@pytest.mark.parametrize(
    ("weight", "addend", "message"),
    [((8, 5), None, "cannot take"), ((8, 4), (3,), "cannot add")],
)
def test_shapes_that_do_not_fit_are_named(weight, addend, message):
    with pytest.raises(RuntimeError, match=message):
        project(torch.ones(1, 4, device=DEVICE), [randn(*weight)], [addend and randn(*addend)], None, 0)
