import pytest
import torch
from support import DEVICE, DryDevice, ours, randn, run_ours, served, standing_in
from support.calls import copy_of
from support.compare import assert_agrees, in_float64

import tilewright as tw
from tilewright.core import REGISTRY
from tilewright.targets import SM90

REDUCTIONS = ("_foreach_norm", "_foreach_max")
NAMES = [name for name in tw.ops() if name.startswith("_foreach_") and REGISTRY[name].family not in REDUCTIONS]


def _tensors(dtype):
    def new(*shape):
        return (randn(*shape).abs() + 0.5).to(dtype)

    return [new(), new(3), new(0), new(8, 5).t(), new(20_003), new(65)[1:], new(6, 4)[:, :3]]


def _argument(argument, dtype):
    return {
        "List[Tensor]": lambda: _tensors(dtype),
        "List[number]": lambda: [0.5, 2, -1.5, 3, 0.25, 1, 4],
        "Tensor": lambda: torch.tensor(0.75, dtype=dtype, device=DEVICE),
        "number": lambda: 1.5,
        "bool": lambda: False,
    }[str(argument.type)]()


@pytest.mark.parametrize("name", NAMES)
def test_every_overload(name):
    dtype = torch.bfloat16 if len(name) % 2 else torch.float32
    overload = REGISTRY[name].overload
    values = {a.name: _argument(a, dtype) for a in overload._schema.arguments}
    if name.endswith("ScalarAndTensor"):
        values["exponent"] = [x.contiguous() for x in values["exponent"]]

    def prepared(values):
        first, *rest = values
        given = {name: values[name] for name in rest}
        own = [copy_of(x) for x in values[first]] if isinstance(values[first], list) else values[first]
        return lambda: overload(own, **given) or own

    result, report = run_ours(prepared(values))
    assert report.ran == {name: 1}
    assert_agrees(result, prepared(values)(), prepared(in_float64(values))(), scale=8, overall=True)


@pytest.mark.quick
@pytest.mark.parametrize("order", [2, 1, float("inf")])
def test_norms(order):
    tensors = [randn(size) for size in [1, 7, 70_001, *range(30, 66)]]
    result = served(torch._foreach_norm, tensors, order)
    assert_agrees(result, torch._foreach_norm(tensors, order), torch._foreach_norm(in_float64(tensors), order))


@pytest.mark.quick
def test_more_tensors_than_one_launch_takes():
    tensors, others = [torch.zeros(size, device=DEVICE) for size in range(1, 41)], [randn(n) for n in range(1, 41)]
    served(torch._foreach_add_, tensors, others, alpha=2)
    assert all(torch.equal(x, 2 * y) and x._version == 1 for x, y in zip(tensors, others))
    with standing_in(DryDevice(SM90)) as device, ours():
        torch._foreach_add_(tensors, others)
        assert len(device.launches) == 2
        tw.report(reset=True)
        torch._foreach_add_(tensors[3:], others[3:])
        assert tw.report().compiles == 0


def test_a_tensor_that_is_listed_twice_is_pytorchs():
    x = torch.ones(5, device=DEVICE)
    _, report = run_ours(torch._foreach_mul_, [x, x], 2)
    assert "overlaps" in str(report.reasons["_foreach_mul_.Scalar"])


@pytest.mark.parametrize(
    ("optimizer", "dtype", "options"),
    [
        (torch.optim.AdamW, torch.bfloat16, {}),
        (torch.optim.AdamW, torch.float32, {"weight_decay": 0, "betas": (0.0, 1 - 1e-8)}),
        (torch.optim.Adam, torch.float32, {"weight_decay": 0.1, "maximize": True}),
    ],
)
def test_fused_adam(optimizer, dtype, options):
    """The reference is the unfused optimizer in float64. As in PyTorch's kernel, no write is counted."""
    start = [randn(*shape).to(dtype) for shape in [(), (33, 4), (0,), (5003,)]]
    start[1] = start[1].t()
    start[3][0] = 0.5 if options.get("weight_decay", 1) else torch.inf
    grads = [[torch.randn_like(x) * scale for x in start] for scale in (1e-3, 0, 1)]

    def train(dtype, fused):
        parameters = [x.to(dtype, copy=True).requires_grad_() for x in start]
        stepper = optimizer(parameters, lr=0.1, fused=fused, **options)
        for step in grads:
            for parameter, grad in zip(parameters, step):
                parameter.grad = grad.to(dtype, copy=True)
            stepper.step()
            stepper.param_groups[0]["lr"] *= 0.5
        assert not (fused and any(x._version for x in parameters))
        return [x.detach() for each in parameters for x in (each, stepper.state[each]["exp_avg_sq"])]

    result, report = run_ours(train, dtype, True)
    assert report.ran[f"_fused_{optimizer.__name__.lower()}_"] == 3
    assert_agrees(result, train(dtype, True), train(torch.float64, False), scale=8, overall=True)


@pytest.mark.parametrize(
    ("optimizer", "options"), [(torch.optim.AdamW, {"amsgrad": True}), (torch.optim.SGD, {"momentum": 0.9})]
)
def test_an_optimizer_with_clipping(optimizer, options):
    start, grads = [randn(33, 4), randn(7)], [[randn(33, 4), randn(7)] for _ in range(3)]

    def train():
        parameters = [x.clone().requires_grad_() for x in start]
        stepper = optimizer(parameters, lr=0.1, weight_decay=0.01, foreach=True, **options)
        for step in grads:
            for parameter, grad in zip(parameters, step):
                parameter.grad = grad.clone()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            stepper.step()
        return parameters

    result, report = run_ours(train)
    torch.testing.assert_close(result, train())
    assert {"_foreach_norm.Scalar", "_foreach_mul_.Tensor"} <= set(report.ran)
    assert not [name for name in report.declined if name.startswith("_foreach")]


def test_copying_floats_to_uint8_is_left_to_pytorch():
    """On a GPU its kernel for lists turns a negative float into 0, and its kernel for one tensor wraps it."""
    sources = [randn(9) * 9 for _ in range(2)]
    expected, found = ([x.new_empty(9, dtype=torch.uint8) for x in sources] for _ in range(2))
    torch._foreach_copy_(expected, sources)
    with ours():
        torch._foreach_copy_(found, sources)
    assert "uint8" in str(tw.report().reasons["_foreach_copy_"])
    torch.testing.assert_close(found, expected)
