"""Operators that move elements give PyTorch's bits and strides, whatever the layout."""

import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, ON_GPU, DryDevice, current_device, ours, run_ours, served, standing_in, tensor
from support.calls import copy_of, outcome
from support.compare import assert_same_layout

import tilewright as tw
from tilewright.kernels.movement import row_sums

aten = torch.ops.aten


def values(*shape, dtype=torch.float16):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(-4, 5, shape, device=DEVICE).to(dtype)


def ids(high, *shape, dtype=torch.int64):
    return torch.randint(high, shape, device=DEVICE, dtype=dtype)


def distinct(high, *shape):
    return torch.rand(*shape[:-1], high, device=DEVICE).argsort()[..., : shape[-1]]


def channels_last(*shape):
    return values(*shape).contiguous(memory_format=torch.channels_last)


def check(function, *args):
    def copies():
        return [copy_of(x) if isinstance(x, torch.Tensor) else x for x in args]

    expected, actual = function(*copies()), served(function, *copies())
    assert_same_layout(actual, expected)
    assert torch.equal(actual, expected)


def put(x, indices, source, accumulate=False):
    return aten.index_put_(x, indices, source, accumulate)


CASES = {
    "cat, KV cache": lambda: (torch.cat, [values(2, 4, 77, 64), values(2, 1, 4, 64).transpose(1, 2)], -2),
    "cat, rotary": lambda: (torch.cat, values(2, 4, 77, 64).chunk(2, -1)[::-1], -1),
    "cat, odd lengths": lambda: (torch.cat, [values(301, n) for n in (3, 0, 16, 1, 21)], 1),
    "cat, unaligned": lambda: (torch.cat, [values(4097)[1:], values(4096)]),
    "cat, many": lambda: (torch.cat, [values(9, 8 * (1 + n % 3)) for n in range(17)], 1),
    "cat, promoted": lambda: (torch.cat, [values(5, 3, dtype=d) for d in (torch.int64, torch.half, torch.bool)]),
    "cat, empty vector": lambda: (torch.cat, [values(0, dtype=torch.float32), values(2, 3, 8), values(2, 1, 8)], -2),
    "cat, nothing": lambda: (torch.cat, [values(0, 3), values(0, 2)], 1),
    "cat, channels last": lambda: (torch.cat, [channels_last(2, 8, 5, 3), channels_last(2, 16, 5, 3)], 1),
    "cat, out": lambda: (lambda a, out: torch.cat([a, a], 1, out=out), values(8, 8), values(16, 9).t()[:8]),
    "stack": lambda: (torch.stack, [values(70, 64), values(70, 128)[:, 64:], values(64).expand(70, 64)], 1),
    "stack, interleaved": lambda: (torch.stack, [values(70, 64)[:, ::2], values(70, 32)], -1),
    "stack, 0-d": lambda: (torch.stack, [values(), values(), values()]),
    "embedding": lambda: (F.embedding, ids(50, 3, 200), values(50, 72, dtype=torch.bfloat16)),
    "embedding, strided": lambda: (F.embedding, ids(50, 40, 3, dtype=torch.int32).t(), values(37, 50).t()),
    "embedding, 0-d": lambda: (F.embedding, ids(50), values(50, 8)),
    "embedding, no ids": lambda: (F.embedding, ids(50, 2, 0), values(50, 8)),
    "index_select, middle": lambda: (torch.index_select, values(9, 20, 64), 1, ids(20, 70)),
    "index_select, last": lambda: (torch.index_select, values(90, 64, dtype=torch.bool), -1, ids(64, 128)),
    "index_select, 0-d": lambda: (torch.index_select, values(), 0, ids(1, 1)),
    "gather": lambda: (torch.gather, values(90, 70), 1, ids(70, 80, 96)),
    "gather, rows": lambda: (torch.gather, values(3, 50, 64), 1, ids(50, 3, 200, 1).expand(3, 200, 64)),
    "scatter": lambda: (torch.scatter, values(70, 90).t(), 1, distinct(70, 88, 64), values(91, 65)),
    "scatter, value": lambda: (torch.Tensor.scatter_, values(90, 70), 1, ids(70, 90, 64), 0.1),
    "scatter, value in rows": lambda: (torch.scatter, values(90, 64), 0, ids(90, 9, 1).expand(9, 64), -7),
    "scatter_add": lambda: (torch.scatter_add, values(90, 7, dtype=torch.int64), 1, ids(7, 90, 64), ids(9, 90, 64)),
    "index_add": lambda: (
        lambda x, i, y: x.index_add_(0, i, y, alpha=2),
        values(40, 64),
        ids(40, 300),
        values(300, 64),
    ),
    "index": lambda: (aten.index, values(50, 6, 16), [ids(100, 7, 60) - 50]),
    "index, adjacent": lambda: (aten.index, values(5, 6, 7, 16), [None, ids(6, 9, 1), ids(7, 8, dtype=torch.int32)]),
    "index, apart": lambda: (aten.index, channels_last(5, 6, 7, 16), [None, ids(6, 9), None, ids(16, 9)]),
    "index_put_": lambda: (put, values(2, 4, 99, 64), [None, None, distinct(99, 70) - 99], values(4, 70, 64)),
    "index_put_, a number": lambda: (put, values(9, 8), [ids(9, 5), ids(8, 5)], values().cpu()),
    "index_put": lambda: (torch.index_put, values(8, 9).t(), [distinct(9, 4)], values(8)),
    "index_put_, sums": lambda: (put, values(5, 3, 8), [ids(10, 2, 40) - 5], values(40, 3, 8), True),
    "index_put_, counts": lambda: (put, ids(3, 5, 6), [ids(5, 900), ids(6, 900)], tensor(1), True),
    "pad": lambda: (F.pad, values(3, 70, 64), (8, 16, -2, 3), "constant", -1.5),
    "pad, odd": lambda: (F.pad, values(70, 64, dtype=torch.int64), (0, 1), "constant", -100),
    "pad, channels last": lambda: (F.pad, channels_last(2, 8, 9, 9), (1, 2, 3, 0)),
    "pad, only cropping": lambda: (F.pad, values(9, 8).t(), (-1, -2)),
    "pad, empty": lambda: (F.pad, values(3, 0), (1, 2), "constant", 3),
    "flip, rows": lambda: (torch.flip, values(3, 200, 64), (0, 1)),
    "flip, columns": lambda: (torch.flip, values(64, 200).t()[::2], (0,)),
    "flip, 0-d": lambda: (torch.flip, values(), (0,)),
    "repeat": lambda: (torch.Tensor.repeat, values(16, 30).t(), (2, 3, 5)),
    "repeat, never": lambda: (torch.Tensor.repeat, values(3), (2, 0)),
    "tril": lambda: (torch.tril, values(3, 70, 72), -3),
    "tril, far diagonal": lambda: (torch.tril, values(5, 8), 2**40),
    "triu": lambda: (torch.triu, values(71, 70, dtype=torch.bool).t(), 1),
    "triu_, transposed": lambda: (torch.Tensor.triu_, values(3, 70, 72).mT, 2),
    "tril_": lambda: (torch.Tensor.tril_, values(70, 72), 5),
}


@pytest.mark.quick
@pytest.mark.parametrize("case", CASES)
def test_equals_pytorch(case):
    check(*CASES[case]())


def test_take_resizes_an_empty_out_like_its_index():
    check(lambda x, index, out: torch.take(x, index, out=out), values(40), distinct(40, 3, 5).t(), values(0))


def _any_layout(draw, x):
    """The same values with the dimensions in any order, and sometimes gaps or an offset."""
    order = draw.sample(range(x.dim()), x.dim())
    margin = draw.choice([0, 0, 1, 8])
    room = x.new_zeros([x.shape[dim] + margin for dim in order])
    inner = room[tuple(slice(margin, None) for _ in order)]
    return inner.permute([order.index(dim) for dim in range(x.dim())]).copy_(x)


@pytest.mark.parametrize("seed", range(30))
def test_random_layouts(seed):
    draw = random.Random(seed)
    shape = [draw.choice([1, 2, 3, 8]) for _ in range(draw.randint(2, 4))]
    x, y = (_any_layout(draw, values(*shape, dtype=torch.int32)) for _ in range(2))
    dim = draw.randrange(len(shape))
    check(torch.cat, [x, draw.choice([x, y]), x], dim)
    check(torch.flip, x, draw.sample(range(len(shape)), 2))
    check(F.pad, x, [draw.choice([0, 0, 1, 4]) for _ in range(4)])
    check(torch.triu, x, dim - 1)
    check(torch.scatter_add, x, dim, _any_layout(draw, ids(shape[dim], *shape)), y)
    indices = [None] * len(shape)
    for d in draw.sample(range(len(shape)), draw.randint(1, 2)):
        index_shape = draw.choice([(3, 4), (3, 4), (3, 1), (4,), ()])
        indices[d] = _any_layout(draw, ids(shape[d], *index_shape, dtype=draw.choice([torch.int32, torch.int64])))
    check(aten.index, x, indices)


@pytest.mark.parametrize(("rows", "count", "width"), [(3, 530, 8), (40, 70, 1027), (1, 128, 16)])
def test_embedding_gradient_with_repeated_ids(rows, count, width):
    grad, tokens = values(2, count // 2, width), ids(rows, count // 2, 2).t()
    check(aten.embedding_dense_backward, grad, tokens, rows + 1, 1, False)


def test_embedding_gradient_is_summed_in_float32():
    grad = torch.ones(400, 8, dtype=torch.bfloat16, device=DEVICE)
    result = served(aten.embedding_dense_backward, grad, ids(1, 400), 2, -1, False)
    assert result.tolist() == [[400] * 8, [0] * 8]  # a bfloat16 sum stops at 256


def test_ids_whose_sort_keys_need_64_bits():
    check(put, values(2**25, dtype=torch.float16), [2**25 - 1 - ids(5, 70) * 2**22], values(70), True)


def test_ids_that_are_sorted_by_radix(monkeypatch):
    """Most are the padding index, whose rows cost the interpreter little."""
    monkeypatch.setattr(row_sums, "_MAX_RANKED_IDS", 1024)
    index, grad = torch.full((1100,), 7, device=DEVICE), values(1100, 3)
    index[::50] = ids(2, 22) * 256 + 1
    expected = grad.new_zeros(300, 3).index_add_(0, index, grad).index_fill_(0, tensor(7), 0)
    torch.testing.assert_close(served(torch.ops.aten.embedding_dense_backward, grad, index, 300, 7, False), expected)


def test_offsets_past_32_bits():
    x = torch.empty(2049, 2**20, dtype=torch.int8, device=DEVICE)  # only the pages that are touched take memory
    watched = [0, 1, 2047, 2048]
    for row in watched:
        x[row] = 0
    last, column = tensor([2048], torch.int32), x[:, :16]
    served(put, x, [last], torch.ones(2**20, dtype=torch.int8, device=DEVICE))
    assert [x[row].sum().item() for row in watched] == [0, 0, 0, 2**20]
    assert served(torch.index_select, column, 0, last).all()
    ends = x[::2048, :16]
    for function in (
        lambda: torch.cat([ends, ends]),
        lambda: ends.flip(0),
        lambda: F.pad(ends, (0, 0, 2, 0)),
        ends.triu,
    ):
        check(function)


OUT_OF_RANGE = [
    "x.index_select(0, i + 4)",
    "torch.nn.functional.embedding(i - 1, x)",
    "x[i + 2**32]",
    "x.index_put_([i - 5], x[0].clone())",
    "x.index_put_([i + 4], x[0].clone(), accumulate=True)",
    "x.scatter_(0, i[None] + 4, 7)",
    "x.index_add_(0, i - 1, x[:1].clone())",
]


@pytest.mark.skipif(ON_GPU, reason="the assertion would end the GPU's context")
@pytest.mark.parametrize("call", OUT_OF_RANGE)
def test_an_index_out_of_range_raises_and_writes_nothing(call):
    around = torch.arange(96.0).view(12, 8)
    with ours(), pytest.raises(RuntimeError, match="index out of bounds"):
        eval(call, {"torch": torch, "x": around[4:8], "i": tensor([0])})
    assert torch.equal(around.flatten(), torch.arange(96.0))


@pytest.mark.gpu
def test_an_index_out_of_range_asserts_on_the_gpu():
    setup = (
        "import torch, tilewright as tw; tw.enable('all'); x = torch.ones(4, 8).cuda(); i = torch.tensor([0]).cuda()"
    )
    commands = [[sys.executable, "-c", f"{setup}; {call}; torch.cuda.synchronize()"] for call in OUT_OF_RANGE[::2]]
    for child in [subprocess.Popen(c, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) for c in commands]:
        output = child.communicate()[0]
        assert child.returncode and "device-side assert" in output and "Assertion `index out of bounds`" in output, (
            output
        )


@pytest.mark.parametrize(
    ("case", "runs"),
    [
        ("scatter", False),
        ("index_add", False),
        ("index_put_", False),
        ("scatter_add", True),
        ("index_put_, sums", True),
    ],
)
def test_determinism(case, runs):
    call = CASES[case]()
    torch.use_deterministic_algorithms(True)
    try:
        _, report = run_ours(*call)
    finally:
        torch.use_deterministic_algorithms(False)
    assert bool(report.declined) != runs, report


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[x[:, :2] > 0],
        lambda x: torch.cat([x, x[:, :2]]),
        lambda x: torch.cat([x[:2], x[2:]], out=x),
        lambda x: x.gather(0, ids(4, 2)),
        lambda x: x.scatter(0, ids(4, 2, 8), x.float()),
        lambda x: x.index_add(0, ids(4, 3), x),
        lambda x: x[:0][ids(4, 2)],
        lambda x: x.flip(0, -2),
    ],
)
def test_bad_input_is_left_to_pytorch(call):
    x = values(4, 8)
    expected, (actual, report) = outcome(lambda: call(x.clone())), run_ours(outcome, lambda: call(x.clone()))
    assert report.declined and type(actual) is type(expected)


def test_a_growing_cache_does_not_compile():
    cache, step = values(1, 2, 2, 8), values(1, 2, 1, 8)
    with standing_in(DryDevice(current_device().target)), ours(include="cat"):
        for _ in range(20):
            cache = torch.cat([cache, step], -2)
        assert (tw.report().ran, tw.report().compiles) == ({"cat": 20}, 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.cat([values(2, 8)] * 9),
        lambda: torch.cat([values(1025, 1025)] * 2, 1),
        lambda: F.pad(values(1025, 1025), (0, 0, 0, 1)),
        lambda: values(4, 3).index_add_(0, ids(4, 2), values(2, 3)),
        lambda: aten.embedding_dense_backward(values(20000, 1), ids(4, 20000), 4, -1, False),
    ],
)
def test_fast_mode_leaves_pytorch_what_it_does_faster(call):
    with ours(mode="fast", include=["cat", "constant_pad_nd", "index_add", "embedding_dense_backward"]):
        call()
    assert tw.report().declined and not tw.report().ran
