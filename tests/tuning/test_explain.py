import pytest
import torch
from support import ON_GPU
from support.commands import fails, succeeds

from tilewright.kernels.gemm import GemmConfig, Problem, rank
from tilewright.kernels.gemm.heuristics.ranking import Winner
from tilewright.runtime.device import Device
from tilewright.runtime.formats.store import Entry, Scope
from tilewright.targets import GFX942

PROBLEM = Problem(4096, 4096, 4096, torch.bfloat16, torch.bfloat16)
LINEAR = "linear 4096x4096 4096x4096 --mode all"


@pytest.fixture(autouse=True)
def nothing_compiles(monkeypatch):
    monkeypatch.delattr(Device, "launcher")


def _explain(line):
    return succeeds("explain", *line.split())


@pytest.mark.parametrize(
    ("line", "understood", "overload"),
    [
        ("add 8x1024 1024", "add(bfloat16[8, 1024], bfloat16[1024])", "add.Tensor"),
        ("torch.mul 8\N{MULTIPLICATION SIGN}4 -0.5 --dtype Half", "mul(float16[8, 4], -0.5)", "mul.Tensor"),
        ("softmax 64x4096 -1", "softmax(bfloat16[64, 4096], -1)", "_softmax"),
        ("sum 8,4,2 0,1 keepdim=true", "sum(bfloat16[8, 4, 2], [0, 1], keepdim=True)", "sum.dim_IntList"),
        ("F.linear (2, 8, 16) 32 X 16 32", "linear(bfloat16[2, 8, 16], bfloat16[32, 16], bfloat16[32])", "addmm"),
        ("aten.mm.default 8x16 32x16.T", "mm.default(bfloat16[8, 16], bfloat16[32, 16].T)", "mm"),
        ("matmul 2x16x8T 2x16x4 --dtype fp32", "matmul(float32[2, 16, 8].T, float32[2, 16, 4])", "bmm"),
        ("embedding 8:i64 100x64", "embedding(int64[8], bfloat16[100, 64])", "embedding"),
        ("cat 8x4 8x4 1", "cat([bfloat16[8, 4], bfloat16[8, 4]], 1)", "cat"),
        ("max 8x64 1", "max(bfloat16[8, 64], 1)", "max.dim"),
        ("sort 8x64", "sort(bfloat16[8, 64])", "sort.stable"),
        ("gelu 8 approximate=tanh", "gelu(bfloat16[8], approximate='tanh')", "gelu"),
        ("rms_norm 8x64 64 64", "rms_norm(bfloat16[8, 64], [64], bfloat16[64])", "_fused_rms_norm"),
    ],
)
def test_a_call_is_understood_and_planned(line, understood, overload):
    output = _explain(f"{line} --mode all --target sm90")
    assert understood in output and f"\n{overload}: served\n" in output and "num_warps=" in output


def test_the_default_target_is_named():
    assert ("this machine's" if ON_GPU else "sm90 (the default") in _explain("neg 8")


def test_a_decline_has_its_reason():
    assert "sin: left to PyTorch: complex64 is not served" in _explain("sin 8 --dtype complex64")
    assert "left to PyTorch: Tilewright does not serve this overload" in _explain("digamma 8")
    assert "convolution: left to PyTorch" in _explain("conv2d 1x3x8x8 4x3x3x3")


def test_a_product_shows_its_runners_up_and_why_they_lost():
    output, (pick, second, *_) = _explain(f"{LINEAR} --target MI300X"), rank(PROBLEM, GFX942).candidates
    assert "unmeasured on gfx942" in output and f"1. {pick.config}" in output
    assert "is further from the rule +" in output.partition(f"2. {second.config}")[2].splitlines()[0]
    assert "unmeasured" not in _explain(f"{LINEAR} --target h100")


def test_pins_and_batch_invariance_reach_the_planner():
    output = _explain(f"{LINEAR} --target sm90 --pin block_m=256 --pin is_persistent=false")
    assert "1. 256x" in output and "Rejected:" in output and "registers a thread" in output
    assert "batch_invariant=True forbids" in fails("explain", *f"{LINEAR} --batch-invariant --pin split_k=2".split())


def test_a_stored_winner_is_shown_where_it_applies(store):
    config = GemmConfig(block_m=32, block_n=64, block_k=32, group_m=3)
    store.write(Entry(Scope("sm90", "NVIDIA H200"), Winner(PROBLEM, config, 170.0, 180.0, True)))
    for target in ("sm90", "h200"):
        output = _explain(f"{LINEAR} --target {target}")
        assert "NVIDIA H200" in output and "170.0 us against PyTorch's 180.0" in output and f"1. {config}" in output
    assert "Tuned" not in _explain(f"{LINEAR} --target h100")
    assert "Not used: does not have the pinned block_m=64" in _explain(f"{LINEAR} --target sm90 --pin block_m=64")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gellu 8", "Did you mean 'gelu'"),
        ("add.Tensr 8 8", "no overload 'tensr'"),
        ("mm 4x5 6x7", "PyTorch refuses mm(bfloat16[4, 5], bfloat16[6, 7])"),
        ("mm 4x 4x4", "cannot read '4x'"),
        ("neg 8 --dtype bf17", "no dtype 'bf17'"),
        ("neg 8 --target h900", "no target 'h900'"),
        ("sum 8 --dim 0", "no option --dim"),
        ("mm 8x8 8x8 --pin blok_m=64", "Did you mean 'block_m'"),
        ("mm 8x8 8x8 --pin block_m", "name=value"),
    ],
)
def test_bad_input_names_its_cause(line, message):
    assert message in fails("explain", *line.split())
