"""Every style of kernel in examples/gallery, in every way that it can be run."""

import pytest
import torch
from gallery import arguments, assembly, plain, product
from gallery.cases import cases
from support import DEVICE, ON_GPU, randn
from torch.utils._pytree import tree_map_only

import tilewright as tw
from tilewright import testing

NAMES = list(cases("meta"))
AS_PYTHON = {"atomics": "it calls zeros"}
if ON_GPU:
    AS_PYTHON |= dict.fromkeys(
        ["device descriptor 1-D", "device descriptor 2-D"],
        "a kernel needs scratch memory, a cluster or a cooperative grid",
    )
COMPILED_BY_DEFAULT = ["autotuned", "every argument", "nested", "host descriptor 2-D", "device descriptor 1-D"]


def bound(function, case):
    return lambda *args: function(*args, **case.keywords)


def outcome(function, case, into=None):
    """Its result and its arguments afterwards."""
    args = into or tree_map_only(torch.Tensor, torch.clone, case.examples)
    return function(*args), [x for x in args if isinstance(x, torch.Tensor)]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.quick
@pytest.mark.parametrize("name", NAMES)
def test_it_agrees_with_its_reference_and_is_replayed_if_plain(name):
    case = cases(DEVICE, rows=37 if ON_GPU else 5)[name]
    layouts = {} if case.any_layout else {"layouts": ["contiguous"]}
    close = {"rtol": 2e-3, "atol": 2e-3} if name == "matmul" else {}
    op = bound(case.op, case) if case.keywords else case.op
    testing.check(op, bound(case.reference, case), *case.examples, targets=[], **layouts, **close)
    tw.report(reset=True)
    outcome(op, case)
    report = tw.report()
    if name in AS_PYTHON:
        assert list(report.reasons.values()) == [{AS_PYTHON[name]: 1}]
    else:
        assert list(report.ran.values()) == [1] and not report.declined


@pytest.mark.parametrize("name", NAMES)
def test_it_compiles_for_both_vendors(name, request):
    if name not in COMPILED_BY_DEFAULT and not request.config.getoption("--every-sample"):
        pytest.skip("runs with --every-sample")
    case = cases("meta")[name]
    for target in ("sm90", "gfx942"):
        kernels = tw.compile(bound(case.op, case), *case.examples, target=target)
        assert kernels and not any(kernel.spills for kernel in kernels)
        assert len(kernels) == 2 or name != "autotuned"  # the third config is pruned


@pytest.mark.quick
@pytest.mark.parametrize(
    ("target", "stage", "pure", "impure"),
    [("sm90", "ptx", "xor.b32", "nanosleep"), ("gfx942", "amdgcn", "v_xor_b32", "s_sleep")],
)
def test_each_target_gets_its_own_assembly(target, stage, pure, impure):
    ids = torch.empty(256, dtype=torch.int32)
    xor, copy = tw.compile(lambda x: assembly.sleepy_copy(assembly.xor(x, x)), ids, target=target)
    assert pure in xor.stages[stage] and "\"a\" ^ 'b'" in xor.stages[stage] and impure in copy.stages[stage]


def test_compiled_results_are_eagers_from_one_graph_for_any_size():
    def everything(examples):
        return {name: outcome(bound(case.op, case), case, examples[name]) for name, case in gallery.items()}

    gallery = cases(DEVICE)
    compiled = torch.compile(everything, backend="inductor" if ON_GPU else "aot_eager", fullgraph=True, dynamic=True)
    for rows, columns in [(150, 136), (67, 200)] if ON_GPU else [(3, 16), (5, 24)]:
        examples = {name: case.examples for name, case in cases(DEVICE, rows, columns).items()}
        first, second = (tree_map_only(torch.Tensor, torch.clone, examples) for _ in range(2))
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_same_bits(compiled(first), everything(second))


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients(compiled):
    def ours(x, w):
        return arguments.activate(plain.add(product.matmul(x, w), x), kind="sigmoid")

    inputs = randn(5, 16).requires_grad_(), randn(16, 16).requires_grad_()
    function = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True) if compiled else ours
    expected = torch.autograd.grad((inputs[0] @ inputs[1] + inputs[0]).sigmoid().sum(), inputs)
    torch.testing.assert_close(torch.autograd.grad(function(*inputs).sum(), inputs), expected)
    assert sorted(tw.report().ran.values()) == [1, 1, 3]


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_graph_replayed_results_are_eagers(name):
    case, later = (cases(DEVICE, 150, 136)[name] for _ in range(2))
    op = bound(case.op, case)
    outcome(op, case)  # an autotuner settles
    outcome(op, case)  # its plan is made
    static = tree_map_only(torch.Tensor, torch.clone, case.examples)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = outcome(op, case, static)
    for values in (later, case):
        for tensor, value in zip(static, values.examples, strict=True):
            if isinstance(tensor, torch.Tensor):
                tensor.copy_(value)
        graph.replay()
        assert_same_bits(captured, outcome(op, values))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in NAMES if "autotuned" not in name and "device" not in name])
def test_a_replay_gives_the_bits_of_tritons_own_launch(name):
    case = cases(DEVICE, 150, 136)[name]
    assert_same_bits(outcome(bound(case.op, case), case), outcome(bound(case.op.__wrapped__, case), case))
