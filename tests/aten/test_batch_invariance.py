"""With `batch_invariant=True`, a row's result has the same bits in any batch, position and layout."""

import re
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, ON_GPU, DryDevice, current_device, ours, randn, standing_in, with_target

import tilewright as tw
from tilewright.compiler.build import compile_variant
from tilewright.compiler.variant import Variant
from tilewright.core import REGISTRY
from tilewright.operators import library
from tilewright.runtime import native
from tilewright.targets import SM90, ReductionTiles, RowTiles

aten = torch.ops.aten


def _weight(x):
    return torch.linspace(0.5, 1.5, x.shape[-1], device="cpu").to(x)


def _layer_norm_gradient(x, grad, weight):
    """The weight's gradient is taken too, since the same kernel sums it."""
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    return torch.autograd.grad(F.layer_norm(x, weight.shape, weight), (x, weight), grad)[:1]


@cache
def _overload(name):
    """PyTorch fuses rms_norm only on a GPU, so elsewhere its planner serves an operator of our own."""
    op = REGISTRY[name]
    schema = str(op.overload._schema)
    return (
        op.overload
        if ON_GPU
        else library.Operator(name, schema[schema.index("(") :], op.planner, lambda *args: None).overload
    )


def _rms_norm_and_gradient(x, grad, weight):
    y, rstd = _overload("_fused_rms_norm")(x, weight.shape, weight, None)
    return y, rstd, _overload("_fused_rms_norm_backward")(grad, x, weight.shape, rstd, weight, [True, True])[0]


def _group_norm_and_gradient(x, grad, weight):
    x, channels = x.detach().requires_grad_(), 8 if x.shape[1] % 8 == 0 else 1
    grouped = x.reshape(len(x), channels, -1)
    y = F.group_norm(grouped, min(channels, 2), weight[:channels].contiguous()).flatten(1)
    return y.detach(), *torch.autograd.grad(y, x, grad)


# Each takes a batch of rows, another like it, and one row of weights. Its results have the batch first.
FUNCTIONS = {
    "sum": lambda x, g, w: [x.sum(-1)],
    "mean": lambda x, g, w: [x.mean(-1, keepdim=True)],
    "prod": lambda x, g, w: [(x / 64 + 1).prod(-1)],
    "var_mean": lambda x, g, w: torch.var_mean(x, -1),
    "linalg_vector_norm": lambda x, g, w: [torch.linalg.vector_norm(x, dim=-1)],
    "logsumexp": lambda x, g, w: [x.logsumexp(-1)],
    "cumsum": lambda x, g, w: [x.cumsum(-1)],
    "_softmax": lambda x, g, w: [x.softmax(-1)],
    "_log_softmax": lambda x, g, w: [x.log_softmax(-1)],
    "_softmax_backward_data": lambda x, g, w: [aten._softmax_backward_data(g, x, -1, x.dtype)],
    "_log_softmax_backward_data": lambda x, g, w: [aten._log_softmax_backward_data(g, x, -1, x.dtype)],
    "native_layer_norm": lambda x, g, w: aten.native_layer_norm(x, w.shape, w, w, 1e-5),
    "native_layer_norm_backward": _layer_norm_gradient,
    "_fused_rms_norm_backward": _rms_norm_and_gradient,
    "native_group_norm_backward": _group_norm_and_gradient,
}
every_function = pytest.mark.parametrize("name", FUNCTIONS)


def _relaid(x, strides, offset=0):
    size = offset + sum((size - 1) * stride for size, stride in zip(x.shape, strides)) + 1
    return x.new_empty(size).as_strided(x.shape, strides, offset).copy_(x)


LAYOUTS = {
    "dense": lambda x: x.clone(),
    "unaligned": lambda x: _relaid(x, (x.shape[1], 1), offset=1),
    "odd row stride": lambda x: _relaid(x, (x.shape[1] + 1 | 1, 1)),
    "aligned row stride": lambda x: _relaid(x, (-(-x.shape[1] // 8) * 16, 1)),
    "transposed": lambda x: _relaid(x, (1, len(x))),
}


def _invariantly(family, function, *args):
    tw.report(reset=True)
    with ours(batch_invariant=True):
        results = function(*args)
    report = tw.report()
    assert any(family.strip("_") in name for name in report.ran), report
    assert not [name for name in report.declined if REGISTRY[name].accumulates], report
    return results


def _assert_same_bits(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert a.isfinite().all()
        assert torch.equal(
            *(x.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8) for x in (a, b))
        )


@pytest.fixture
def chip():
    """The GPU, or an interpreter whose small tiles make short rows stream and split."""
    if ON_GPU:
        yield
        return
    rows, reduction = RowTiles(resident_bytes=8192, streamed=2048), ReductionTiles(warps=1, scalars_per_thread=4)
    with with_target(replace(current_device().target, cores=4, rows=rows, reduction=reduction, max_grid=(64, 1, 1))):
        yield


if ON_GPU:
    BATCHES = [(4096, 64), (4096, 1000), (4096, 4096), (600, 50257), (40, 2**20)]
    CASES = [(*batch, dtype) for batch in BATCHES for dtype in (torch.float32, torch.bfloat16)]
else:
    CASES = [(9, 64, torch.float32), (3, 2101, torch.float32)]


@every_function
@pytest.mark.parametrize(("rows", "width", "dtype"), CASES, ids=str)
@pytest.mark.share(9)
def test_a_row_is_the_same_in_any_batch(name, rows, width, dtype, chip):
    x, grad = randn(rows, width, dtype=dtype), randn(rows, width, dtype=dtype)
    run = partial(_invariantly, name, FUNCTIONS[name])
    weight = _weight(x)
    whole = run(x, grad, weight)
    parts = [slice(1, 2), slice(rows - 2, rows)] + [slice(3, 3 + count) for count in (7, 33, 300) if ON_GPU]
    for part in parts:
        _assert_same_bits(run(x[part], grad[part], weight), [y[part] for y in whole])
    for layout in LAYOUTS.values() if ON_GPU else [LAYOUTS["odd row stride"], LAYOUTS["transposed"]]:
        _assert_same_bits(run(layout(x[1:]), layout(grad[1:]), weight), [y[1:] for y in whole])


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if ON_GPU or "rms" not in name])
def test_copied_rows_have_the_right_values(name):
    x, grad = (LAYOUTS["transposed"](randn(5, 24)) for _ in range(2))
    actual = _invariantly(name, FUNCTIONS[name], x, grad, _relaid(_weight(x), (2,)))
    torch.testing.assert_close(list(actual), list(FUNCTIONS[name](x, grad, _weight(x))))


def test_a_streamed_row_has_its_whole_gradient(chip):
    x, grad = randn(2, 2600), randn(2, 2600)
    actual = _invariantly("native_layer_norm_backward", _layer_norm_gradient, x, grad, _weight(x))
    torch.testing.assert_close(actual, _layer_norm_gradient(x, grad, _weight(x)))


def test_a_split_softmax_is_the_same_in_any_batch():
    target, width = current_device().target, 2**20
    if not ON_GPU:
        target, width = replace(target, cores=2, rows=RowTiles(resident_bytes=512, streamed=128)), 32 * 128
    x = randn(2, width)
    with with_target(target):
        whole, alone = (_invariantly("_softmax", torch.softmax, rows, -1) for rows in (x, x[1]))
    _assert_same_bits([alone], [whole[1]])
    torch.testing.assert_close(whole, x.softmax(-1), atol=0, rtol=1e-5)


@pytest.mark.parametrize(("family", "function"), [("sum", torch.sum), ("var", torch.var)])
@pytest.mark.parametrize("dims", [(0,), (1,), (0, 2), (1, 2)], ids=str)
def test_each_kept_position_is_a_row(family, function, dims):
    x = randn(12, 5, 20)
    whole = _invariantly(family, function, x, dims)
    torch.testing.assert_close(whole, function(x, dims))
    rows = x.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims))
    _assert_same_bits([_invariantly(family, function, rows.contiguous(), -1)], [whole])
    _assert_same_bits([_invariantly(family, function, rows.flatten(0, -2)[-1])], [whole.flatten()[-1]])


@pytest.mark.parametrize(("family", "function"), [("_softmax", torch.softmax), ("cumsum", torch.cumsum)])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_row_may_lie_along_any_dim(family, function, dim):
    x = randn(24, 17, 6)
    last = _invariantly(family, function, x.movedim(dim, -1).contiguous(), -1)
    _assert_same_bits([_invariantly(family, function, x, dim)], [last.movedim(-1, dim)])


def test_an_out_tensor_may_lie_any_way():
    x, out = randn(3, 4, 40), randn(4, 3).T
    _invariantly("sum", partial(torch.sum, out=out), x, -1)
    _assert_same_bits([out], [_invariantly("sum", torch.sum, x, -1)])


def test_a_norm_in_a_list_ignores_its_neighbours():
    x, unaligned = randn(70_001), randn(9)[1:]
    alone, beside = (_invariantly("_foreach_norm", torch._foreach_norm, xs) for xs in ([x], [unaligned, x]))
    _assert_same_bits(beside[1:], alone)
    torch.testing.assert_close(beside[0], unaligned.norm())


def test_only_sums_of_floats_are_marked():
    marked = {op.family for op in REGISTRY.values() if op.accumulates}
    assert marked >= {*FUNCTIONS, "std", "cumprod", "_fused_rms_norm", "native_group_norm", "nll_loss_forward"}
    assert not marked & {"amax", "max", "argmax", "any", "all", "add"}


def _summing_launches(name, *inputs):
    """On sm90, those that sum within rows. The weights' gradients and the copies have no say in a row's order."""
    with standing_in(DryDevice(SM90)) as device, ours(batch_invariant=True):
        FUNCTIONS[name](*inputs)
    launches = [launch for launch in device.launches if launch.kernel.__name__ != "pointwise"]
    if name in ("native_layer_norm_backward", "_fused_rms_norm_backward"):
        return [launch for launch in launches if launch.kernel.__name__ == "rows"]
    # A reduction of one element has no order.
    return [
        launch for launch in launches if launch.kernel.__name__ != "reduce" or launch.arguments["reduced"].sizes != (1,)
    ]


def _order(launch):
    """The binary, and the run-time arguments that share out a row."""
    schedule = {
        "reduce": lambda reduced, schedule, **_: (reduced.sizes, schedule[1:]),  # all but the number of row tiles
        "rows": lambda width, schedule, **_: (width, schedule[1:]),
        "tilewright_segment_totals": lambda length, span, **_: (length, span),
        "tilewright_scan_segments": lambda window, length, span, **_: (window, length, span),
    }[launch.kernel.__name__]
    return native.load().variant_key(launch._replace(pdl="off")), schedule(**launch.arguments)


def _empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


@every_function
@pytest.mark.parametrize(
    ("width", "most_rows"), [(64, 40_000), (1000, 8192), (4096, 4096), (50257, 600), (2**20, 30)], ids=str
)
def test_one_binary_and_schedule_serve_every_batch(name, width, most_rows):
    batches = [_empty(rows, width) for rows in (1, 2, most_rows)]
    batches += [_empty(3 * width + 1)[1:].view(3, width), _empty(3, width + 1)[:, :width], _empty(width, 3).T]
    batches += [_empty(3, 8, width)[:, -1], _empty(width).expand(3, width)]
    if "group" not in name:
        batches += [_empty(width), _empty(2, 3, width)[:, :2]]
    plans = [_summing_launches(name, x, x, _empty(width)) for x in batches]
    assert plans[0]
    for x, launches in zip(batches, plans):
        assert list(map(_order, launches)) == list(map(_order, plans[0])), (x.shape, x.stride())


@pytest.mark.parametrize("name", ["sum", "var_mean", "cumsum", "_log_softmax", "_fused_rms_norm_backward"])
@pytest.mark.parametrize("width", [4096, 50257])
def test_dense_rows_are_not_copied(name, width):
    x = _empty(5, width)
    with standing_in(DryDevice(SM90)) as device, ours(batch_invariant=True):
        FUNCTIONS[name](x, x, _empty(width))
    assert device.launches
    assert "pointwise" not in {launch.kernel.__name__ for launch in device.launches}


def _layouts_of_sums(launch):
    ttgir = compile_variant(Variant(launch), SM90).asm["ttgir"]
    layouts = dict(re.findall(r"^(#\w+) = (#ttg\..*)$", ttgir, re.MULTILINE))
    operands = re.findall(r"^\s*\}\) : \((tensor<.*)\) -> ", ttgir, re.MULTILINE)
    return [re.sub(r"#\w+", lambda alias: layouts.get(alias[0], alias[0]), types) for types in operands]


@pytest.mark.parametrize(("name", "width"), [("sum", 1000), ("_softmax", 1001)])
def test_wide_indices_and_a_looping_grid_keep_the_layout(name, width):
    """These two are all that a huge batch changes in a binary."""
    x = _empty(2, width)
    (launch,) = _summing_launches(name, x, x, _empty(width))
    huge = launch._replace(constants=launch.constants | {"INDEX": torch.int64, "LOOP": True})
    layouts = _layouts_of_sums(launch)
    assert layouts and all("sizePerThread" in layout for layout in layouts)
    assert _layouts_of_sums(huge) == layouts


def test_a_sum_that_we_do_not_serve_says_so():
    x = torch.ones(2, 1, 4, device=DEVICE)
    with ours(batch_invariant=True), pytest.warns(UserWarning, match="cannot keep aten::addbmm batch invariant"):
        assert torch.addbmm(x[0, 0, 0], x, x.mT) == 9
    with ours():
        assert torch.addbmm(x[0, 0, 0], x, x.mT) == 9
    assert tw.report().unserved == {"addbmm": 1}
