import os
import re
import subprocess
import sys
import tempfile
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, ON_GPU, ours, randn, tensor
from support.planted import planted, wrong_above_two
from support.products import float32_precision

import tilewright as tw
from tilewright.compat import convolves_in_tf32
from tilewright.core import REGISTRY, Policy
from tilewright.kernels.pointwise import InPlace
from tilewright.operators.packed_linear import packed_linear
from tilewright.operators.packed_weight import PackedWeight
from tilewright.verification.call import ObservedCall
from tilewright.verification.message import describe
from tilewright.verification.rounding import nudged


def verifying(**settings):
    return tw.verify(**{"mode": "all", "device": DEVICE, **settings})


@pytest.fixture(autouse=True)
def saved_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def wrong_mul():
    with planted("mul.Tensor", wrong_above_two):
        yield


def mismatch(function, *args, **settings):
    with pytest.raises(AssertionError, match="disagrees with PyTorch") as caught, verifying(**settings):
        function(*args)
    return str(caught.value)


def reproduction(message):
    return textwrap.dedent("\n".join(line for line in message.splitlines() if line.startswith("    ")))


def test_the_first_wrong_call_is_named(wrong_mul):
    x, y = tensor([[1.0, 2.0, 1.0], [1.0, 1.0, 2.0]]).t(), tensor([2.0, 4.0])

    def program():
        doubled = x * y
        (doubled.neg().neg() * y).exp()  # the line

    lines = mismatch(program).splitlines()
    assert lines[0].startswith("Tilewright's mul.Tensor disagrees with PyTorch: the result differs in 4 of 6 elements.")
    assert "At [0, 1] it is 16.01" in lines[0] and "PyTorch's is 16.0 (16.0 in float64)" in lines[0]
    assert lines[1] == f"  self: float32, shape [3, 2], strides [1, 3], {x.device}"
    assert lines[3] == f"Called at {__file__}:{program.__code__.co_firstlineno + 2}" and "# the line" in lines[4]
    assert lines[-1].endswith("exclude='mul.Tensor'.")
    with verifying(exclude="mul.Tensor") as verification:
        program()
    assert verification.agreed == {"neg": 2, "exp": 1}


def test_the_printed_lines_reproduce_it_until_the_kernel_is_mended():
    """In place, on a misaligned view of a large tensor, with a number that PyTorch wraps, and under other settings."""
    x = torch.full((10_000,), 3.0, device=DEVICE)[5001:5010:2]
    with planted("mul_.Tensor", lambda p, x, y: wrong_above_two(p, x, y, out=InPlace(x))):
        message = mismatch(x.mul_, 2.5, batch_invariant=True)
        again = mismatch(exec, reproduction(message), {})
    assert again.splitlines()[:2] == message.splitlines()[:2] and "batch_invariant=True" in message
    exec(reproduction(message), names := {})
    saved = names["saved"]["self"]
    assert saved.tolist() == [7.5] * 5 and saved.data_ptr() % 16 == 4 and saved.untyped_storage().nbytes() < 100


def test_an_empty_out_is_reproduced():
    x = tensor([3.0])
    with planted("mul.out", lambda p, x, y, out: wrong_above_two(p, x, y, out=out)):
        message = mismatch(lambda: torch.mul(x, x, out=tensor([])))
        assert "mul.out" in mismatch(exec, reproduction(message), {})


def test_a_product_is_reproduced_with_its_pins_and_precision():
    right = REGISTRY["addmm"].planner

    def forgets_beta_when_pinned(p, bias, x, w, beta, alpha):
        return right(p, bias, x, w, 1 if p.policy.pins and p.policy.tf32 else beta, alpha)

    bias, x = randn(16), randn(16, 16)
    with planted("addmm", forgets_beta_when_pinned):
        with float32_precision("tf32"), tw.gemm.constraints(split_k=1):
            message = mismatch(lambda: torch.addmm(bias, x, x, beta=2))
        with float32_precision("ieee"), pytest.raises(AssertionError, match="addmm disagrees"):
            exec(reproduction(message), {})


@pytest.mark.parametrize("tf32", [False, True])
def test_a_convolution_is_reproduced_with_the_precision_of_cudnn(tf32):
    call = ObservedCall(REGISTRY["convolution"], {}, Policy(tf32=tf32), "cuda")
    settings = [line for line in reproduction(describe(call, "")).splitlines() if "fp32_precision" in line]
    with float32_precision("ieee"), float32_precision("ieee" if tf32 else "tf32", torch.backends.cudnn.conv):
        exec("\n".join(settings))
        assert convolves_in_tf32() == tf32 and torch.backends.cuda.matmul.fp32_precision == "ieee"


def test_a_wrong_call_in_a_backward_pass(wrong_mul):
    x = tensor([1.0, 2.0]).requires_grad_()
    message = mismatch(lambda: (x * x).backward(tensor([5.0, 5.0])))
    assert f"Called by MulBackward0, in the backward pass at {__file__}" in message and ".backward(" in message


def test_a_mismatch_in_a_thread_or_one_that_is_caught_is_raised_at_the_end(wrong_mul):
    x = tensor([3.0])
    with ThreadPoolExecutor(1) as thread:
        assert "mul.Tensor" in mismatch(lambda: thread.submit(lambda: x * x).exception())


@pytest.mark.parametrize(
    ("planner", "found"),
    [
        (lambda p, x: p.empty(x.shape, torch.int32), "the result has dtype torch.int32, not torch.float32"),
        (lambda p, x: p.empty(x.shape, x.dtype, (1, 2)), "the result has strides (1, 2), not (2, 1)"),
        (lambda p, x: [REGISTRY[name].planner(p, x) for name in ("neg_", "abs")][1], "self differs in 4 of 4"),
    ],
)
def test_layouts_and_inputs_are_checked_too(planner, found):
    with planted("relu", planner):
        assert found in mismatch(torch.relu, tensor([[1.0, 2.0], [3.0, 4.0]]))


def test_serving_what_pytorch_refuses_is_a_mismatch():
    with planted("neg", lambda p, x: p.empty(x.shape, x.dtype)):
        assert re.search(r"PyTorch raises \w+Error: Negation", mismatch(torch.neg, tensor([True])))


def test_a_call_that_a_vendors_library_lacks_is_unchecked(monkeypatch):
    def lacking(call):
        raise RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED.")

    x = tensor([1.0])
    monkeypatch.setattr(ObservedCall, "run", lacking)
    with verifying() as verification:
        torch.neg(x)
    assert verification.unchecked == {"cuBLAS or cuDNN has no kernel for them": 1}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_sum_that_drops_one_term_is_found(dtype):
    right, x = REGISTRY["sum.dim_IntList"].planner, randn(4, 300, dtype=dtype)
    with planted("sum.dim_IntList", lambda p, x, *rest: right(p, x.narrow(1, 0, 299), *rest)):
        assert "sum.dim_IntList" in mismatch(x.sum, 1)


def test_indices_of_ties_may_differ_but_must_point_at_the_values():
    x, right = tensor([[1.0, 7.0, 7.0, 7.0, 0.0, 7.0, 7.0, 3.0] * 5]), REGISTRY["topk"].planner
    with verifying() as verification:
        x.topk(3), x.topk(30, sorted=False)
    assert verification.agreed["topk"] == 2
    with planted("topk", lambda p, x, *rest: right(p, x.narrow(1, 1, 39), *rest)):
        assert "result 1 differs" in mismatch(x.topk, 3)


def test_a_training_step_has_the_same_bits_and_random_state_as_without():
    def step():
        torch.manual_seed(1)
        layers = [torch.nn.Embedding(9, 16), torch.nn.LayerNorm(16), torch.nn.Dropout(), torch.nn.GELU()]
        model = torch.nn.Sequential(*layers, torch.nn.Linear(16, 9)).to(DEVICE)
        optimizer, tokens = torch.optim.AdamW(model.parameters(), foreach=True), torch.randint(9, (12,), device=DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16):
            F.cross_entropy(model(tokens), tokens).backward()
        optimizer.step()
        return [*model.parameters(), torch.rand(3, device=DEVICE), torch.rand(3)]

    with ours():
        expected = step()
    plain = tw.report(reset=True)
    with verifying() as verification:
        actual = step()
    assert all(map(torch.equal, actual, expected))
    assert tw.report().ran == plain.ran
    # Only on NVIDIA's GPUs is there a stream of PyTorch's to compare random numbers with.
    unchecked = {name: count for name, count in plain.ran.items() if REGISTRY[name].draws and not ON_GPU}
    assert {**verification.agreed, **unchecked} == plain.ran
    assert verification.unchecked.total() == sum(unchecked.values())
    assert {"native_layer_norm_backward", "_foreach_addcdiv_.ScalarList", "addmm"} <= set(verification.agreed)


def test_writes_are_applied_once():
    x, out, rows = tensor([1.0, 2.0]), tensor([]), tensor([0, 0])
    with verifying() as verification:
        x.add_(x).index_add_(0, rows, tensor([1.0, 1.0]))
        torch.add(x, 1, out=out)
        torch.mul(x, out, out=out)
    assert (x.tolist(), out.tolist(), x._version) == ([4, 4], [20, 20], 2)
    assert verification.agreed == {"add_.Tensor": 1, "index_add_": 1, "add.out": 1, "mul.out": 1}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_rounding_is_no_alarm(dtype):
    """Each of these cancels, or has more than one right answer."""
    x, tails = randn(8, 200, dtype=dtype), torch.linspace(-9, -3, 500, device=DEVICE).to(dtype)
    balanced, places = torch.cat([x, -x.flip(1)], 1), torch.randint(3, (200,), device=DEVICE)
    narrow = (randn(50, 2, dtype=dtype) + 100).requires_grad_()
    with verifying() as verification:
        balanced.sum(), balanced[:1] @ torch.ones_like(balanced[:1]).t(), balanced.cumsum(1)
        torch.add(x * -0.3, x, alpha=0.3), torch.lerp(x, x * -9, 0.1), F.gelu(tails), F.gelu(tails, approximate="tanh")
        torch.ops.aten.gelu_backward(torch.ones_like(tails), tails, approximate="tanh")
        torch.exp(places, out=torch.empty(200, dtype=torch.float64, device=DEVICE))  # computed in float32
        x[0, :8, None].expand(8, 255).cumsum(1)
        F.layer_norm(x.index_fill(1, places[:1], torch.inf), (200,))
        F.layer_norm(narrow, (2,)).backward(torch.ones_like(narrow))
        x[0, :3].clone().index_add_(0, places, x[1]), x[0, :3].scatter(0, places, x[1])
        x[0, :3].index_put((places,), x[1])
    assert {"mm", "cumsum", "gelu", "native_layer_norm_backward", "scatter.src"} <= set(verification.agreed)


def test_a_probability_of_one_stays_a_probability_while_rounding_is_measured():
    arguments = {"self": torch.full((64,), 0.5), "target": torch.ones(64), "weight": None, "reduction": 2}
    call = ObservedCall(REGISTRY["binary_cross_entropy"], arguments, Policy(), DEVICE)
    moved = nudged(call, 2.0**-16, seed=0).arguments["target"]
    assert ((moved > 0.999) & (moved < 1)).all()


def test_tf32_is_no_alarm_for_packed_weights_with_narrow_scales():
    weight = PackedWeight(torch.randint(2**31, (16, 4)).int().to(DEVICE), randn(16, 1, dtype=torch.float16))
    with float32_precision("tf32"), verifying() as verification:
        packed_linear(randn(40, 32), weight)
    assert verification.agreed["tilewright::packed_product"] == 1


def test_attention_agrees_both_ways_and_a_wrong_scale_is_found():
    q, k, v = (randn(1, 2, 24, 64, dtype=torch.bfloat16).requires_grad_() for _ in range(3))
    with verifying() as verification:
        F.scaled_dot_product_attention(q, k, v, is_causal=True).backward(q.detach())
    forward, _ = sorted(name for name in verification.agreed if "attention" in name)
    right = REGISTRY[forward].planner
    with planted(forward, lambda p, *args: right(p, *args[:-1], 0.1)):
        assert "result 0 differs" in mismatch(F.scaled_dot_product_attention, q, k, v)


def test_blocks_nest_and_one_that_checked_nothing_says_so():
    x = randn(16, 16)
    with verifying() as outer:
        with verifying(include="neg") as inner:
            x.neg()
        with verifying(include="neg") as idle:
            x.abs()
        x.abs()
    with ours():
        x.neg()
    assert (inner.agreed, outer.agreed) == ({"neg": 1}, {"abs": 1})
    assert "Nothing was checked" in str(idle) and "Nothing" not in str(outer)


def test_a_mismatch_is_still_named_when_its_tensors_cannot_be_saved(wrong_mul, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert "could not be saved" in mismatch(torch.mul, tensor([3.0]), tensor([3.0]))


@pytest.mark.gpu
def test_graph_capture_is_left_alone():
    x, graph = randn(8), torch.cuda.CUDAGraph()
    with verifying(include="neg") as verification, torch.cuda.graph(graph):
        result = x.neg()
    graph.replay()
    assert torch.equal(result, -x) and verification.unchecked == {"a CUDA graph was being captured": 1}


def test_the_command_fails_for_a_mismatch_in_a_thread_that_outlives_the_script(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        f"import sys, threading, torch\nsys.path.append({str(Path(__file__).parents[1])!r})\n"
        "from support.planted import planted, wrong_above_two\n"
        "(plant := planted('mul.Tensor', wrong_above_two)).__enter__()\n"
        f"x = torch.arange(4.0, device='{DEVICE}')\n"
        "threading.Timer(0.2, lambda x=x, plant=plant: x * x).start()\n"
        "print(sys.argv[1:])\nsys.exit(0)"
    )
    command = [sys.executable, "-m", "tilewright", "verify", "--device", DEVICE, str(script), "--mode"]
    result = subprocess.run(
        command, capture_output=True, text=True, check=False, env=os.environ | {"TMPDIR": str(tmp_path)}
    )
    assert (result.returncode, result.stdout) == (1, "['--mode']\n")
    summary = result.stderr[result.stderr.index("Tilewright: ") :]
    assert "agreed with PyTorch\nTilewright's mul.Tensor disagrees" in summary and f"Called at {script}:6" in summary
