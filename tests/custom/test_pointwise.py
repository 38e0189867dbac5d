import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from support import DEVICE, randn, tensor
from support.compare import assert_agrees

import tilewright as tw

pytestmark = pytest.mark.quick


@tw.pointwise
def swiglu(gate, up):
    return gate * tl.sigmoid(gate) * up


@swiglu.backward
def swiglu_backward(grad, gate, up):
    opening = tl.sigmoid(gate)
    return grad * up * opening * (1 + gate * (1 - opening)), grad * gate * opening


@tw.pointwise
def affine(x, scale, shift=1, NEGATE: tl.constexpr = False):
    y = x * scale + shift
    return -y if NEGATE else y


@tw.pointwise
def divide_and_compare(x, y):
    return x / y, x > y


def test_a_formula_is_one_kernel_with_pytorchs_layout():
    gate, up = randn(40, 24, dtype=torch.bfloat16).t(), randn(40, dtype=torch.bfloat16)
    assert_agrees(swiglu(gate, up), (F.silu(gate.float()) * up).bfloat16())
    assert tw.report().ran == {"tilewright::swiglu": 1}
    assert swiglu.__name__ == "swiglu"


def test_numbers_keywords_defaults_and_constants():
    x = tensor([1, 2], torch.int32)
    assert_agrees(affine(x, 3), x * 3 + 1)
    assert_agrees(affine(x, shift=x, scale=0.5), x * 0.5 + x)
    assert_agrees(affine(2, x, NEGATE=True), -(2 * x + 1))
    assert_agrees(affine(x.double(), 0.1, 0), x.double() * 0.1)
    assert_agrees(affine(x.half(), torch.tensor(2.0, dtype=torch.float64)), x.half() * 2 + 1)
    tw.report(reset=True)
    assert affine(x, 4).tolist() == [5, 9] and tw.report().compiles == 0


def test_result_dtypes_follow_the_formula():
    x, y = tensor([1, 6]), tensor([4, 3])
    assert_agrees(divide_and_compare(x, y), (x / y, x > y))
    assert_agrees(divide_and_compare(x.half(), y), (x.half() / y, x > y))


def test_out_dtype_masks_and_a_jit_function():
    @tw.pointwise(out_dtype=torch.float32)
    @triton.jit
    def pick(keep, x):
        return tl.where(keep, x * x, 0)

    result = pick(tensor([True, False]), tensor([17.0, 3.0], torch.bfloat16))
    assert (result.dtype, result.tolist()) == (torch.float32, [289, 0])


def test_backward_sums_over_broadcasts():
    inputs = randn(5, 8).requires_grad_(), randn(8, dtype=torch.float64).requires_grad_()
    grad = randn(5, 8, dtype=torch.float64)
    expected = torch.autograd.grad(F.silu(inputs[0].double()) * inputs[1], inputs, grad)
    torch.testing.assert_close(torch.autograd.grad(swiglu(*inputs), inputs, grad), expected)
    assert tw.report().ran == {"tilewright::swiglu": 1, "tilewright::swiglu_backward": 1}


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager"])
def test_each_gradient_has_its_inputs_shape_and_dtype(backend):
    gate, up = randn(3, 1, dtype=torch.bfloat16).requires_grad_(), torch.tensor(2.0, requires_grad=True)
    counts = tensor([1, 2, 3, 4])

    def layer(gate, up):
        return swiglu(swiglu(gate.expand(3, 4), counts).float(), up) + swiglu(gate, counts.float())

    def reference(gate, up):
        return F.silu((F.silu(gate.float()) * counts).bfloat16().float()) * up + F.silu(gate.float()) * counts

    ours = torch.compile(layer, backend=backend, fullgraph=True) if backend else layer
    found, expected = (torch.autograd.grad(f(gate, up).sum(), (gate, up)) for f in (ours, reference))
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0.03)


def test_backward_beside_a_number():
    x = tensor([0.0]).requires_grad_()
    swiglu(x, 3.0).backward()
    assert x.grad.tolist() == [1.5]


def test_a_missing_backward_is_an_error_and_not_a_zero():
    with pytest.raises(RuntimeError, match=r"attach one with @affine\.backward"):
        affine(randn(3).requires_grad_(), 2).sum().backward()


def test_out_writes_in_place_and_autograd_notices():
    x = tensor([1.0, 2.0])
    version = x._version
    assert affine(x, 2, out=x) is x
    assert x.tolist() == [3, 5] and x._version > version


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: swiglu(randn(3), randn(4)), ValueError, "do not broadcast"),
        (lambda: torch.func.jvp(swiglu, (randn(3),) * 2, (randn(3),) * 2), RuntimeError, "no forward-mode"),
        (lambda: swiglu(randn(3).to_sparse(), 1), TypeError, "dense tensors"),
        (lambda: affine(randn(3), 1, NEGATE="yes"), TypeError, "its NEGATE is 'yes'"),
        (lambda: swiglu(1.0, 2.0), TypeError, "at least one tensor"),
        (lambda: swiglu(randn(3)), TypeError, r"takes \(gate, up\)"),
        (lambda: swiglu(randn(3), 1, out=randn(4)), ValueError, "shape is not the result's"),
        (lambda: swiglu(randn(3), 1, out=randn(3).long()), ValueError, "cannot be cast"),
        (lambda: swiglu((x := randn(4))[1:], 1, out=x[:3]), ValueError, "overlaps"),
        (lambda: swiglu(randn(3).requires_grad_(), 1, out=randn(3)), RuntimeError, "no gradient"),
        (lambda: swiglu(randn(3, dtype=torch.complex64), 1), ValueError, "complex64 is not served"),
        (lambda: swiglu(tensor([1]), 1), Exception, "fp32"),
        (lambda: tw.pointwise(lambda x: x), TypeError, "written with def"),
    ],
)
def test_errors_name_their_cause(call, error, message):
    with pytest.raises(error) as raised:
        call()
    assert raised.match(message) if error is not Exception else message in str(raised.getrepr(style="short"))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_torch_compile_makes_one_graph_for_every_size(backend):
    from torch._dynamo.testing import CompileCounterWithBackend

    def layer(gate, up):
        return swiglu(gate.t(), up) + affine(up.detach(), 0.5)

    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for rows, columns in [(6, 9), (11, 7)]:
        inputs = randn(columns, rows).requires_grad_(), randn(columns).requires_grad_()
        results = [(y, *torch.autograd.grad(y.sum(), inputs)) for y in (compiled(*inputs), layer(*inputs))]
        torch.testing.assert_close(*results)
    assert counter.frame_count == 1
    assert tw.report().ran["tilewright::swiglu_backward"] == 4


def test_torch_compile_with_out():
    def step(x):
        affine(x, 2, out=x)
        return x + 1

    x = torch.ones(3, device=DEVICE)
    assert torch.compile(step, backend="aot_eager", fullgraph=True)(x).tolist() == [4] * 3
    assert x.tolist() == [3] * 3
