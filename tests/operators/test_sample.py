"""`tw.nn.sample` gives the tokens of transformers' processors and `torch.multinomial`, and leaves their state."""

import subprocess
import sys
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from support import DEVICE, ON_GPU, DryDevice, current_device, randn, standing_in, tensor, with_target
from support import philox as model
from support.compiling import spills_on_later_tritons
from support.layers import own_calls
from support.sorting import sorting_as_on_a_gpu

import tilewright as tw
from tilewright.bench.operators import sampler as bench
from tilewright.core import Op
from tilewright.kernels.sampler import planning
from tilewright.operators import philox
from tilewright.runtime import native
from tilewright.targets import SM90

pytest.importorskip("transformers")

INF, NAN = float("inf"), float("nan")
SETTINGS = {
    "plain": {},
    "greedy": {"temperature": 0, "top_k": 5, "top_p": 0.5},
    "greedy with a penalty": {"temperature": 0, "repetition_penalty": 3.0},
    "top-k": {"temperature": 1.5, "top_k": 7},
    "top-k of one": {"top_k": 1},
    "top-k beyond the groups": {"top_k": 700, "top_p": 0.613},
    "top-k beyond the row": {"top_k": 2**70},
    "top-p": {"top_p": 0.413},
    "top-p of zero": {"top_p": 0.0},
    "min-p": {"min_p": 0.2},
    "min-p of one": {"min_p": 1.0},
    "cold": {"temperature": 1e-6, "top_p": 0.913},
    "usual": {"temperature": 0.7, "top_k": 20, "top_p": 0.813},
    "all": {"temperature": 0.7, "top_k": 20, "top_p": 0.713, "min_p": 0.3, "repetition_penalty": 1.3},
    "all but top-k": {"temperature": 1.3, "top_p": 0.713, "min_p": 0.01, "repetition_penalty": 0.6},
}
every_setting = pytest.mark.parametrize("setting", SETTINGS)


@pytest.fixture
def small_tiles():
    """Short rows then take several steps of every loop."""
    tiles = planning.Tiles(summary_groups=8, block=16, list_block=256, choice_groups=8)
    native.load().clear_plans()
    with mock.patch.object(planning, "TILES", planning.TILES if ON_GPU else tiles):
        yield
    native.load().clear_plans()


def stock_sample(logits, **options):
    with sorting_as_on_a_gpu():
        return bench.stock_sample(logits, **options)


def seeded(seed):
    return torch.Generator(DEVICE).manual_seed(seed)


def options_for(setting, logits):
    """The previous tokens are the likeliest, each twice, and some others."""
    options = dict(SETTINGS[setting])
    if "repetition_penalty" in options:
        best = logits.topk(min(3, logits.shape[1])).indices
        others = torch.randint(logits.shape[1], (len(logits), 40), device=DEVICE)
        options["previous_tokens"] = torch.cat([best, others, best], 1)
    return options


def assert_as_stock(logits, draws=1, **options):
    ours, stock, calls, before = seeded(1), seeded(1), own_calls(), logits.clone()
    for _ in range(draws):
        tokens = tw.nn.sample(logits, generator=ours, **options)
        assert tokens.dtype == torch.int64
        assert tokens.tolist() == stock_sample(logits, generator=stock, **options).tolist()
        assert torch.equal(ours.get_state(), stock.get_state())
    assert own_calls() == calls + draws
    torch.testing.assert_close(logits, before, atol=0, rtol=0, equal_nan=True)


def varied_rows(vocab, dtype=torch.bfloat16):
    """Flat, peaked, full of ties, mostly masked, and far from zero."""
    x = randn(5, vocab)
    masked = x[3].masked_fill(x[3] < x[3].topk(min(4, vocab)).values[-1], -INF)
    return torch.stack([x[0] * 0.3, x[1] * 4, x[2].round(), masked, x[4] - 300]).to(dtype)


@every_setting
@pytest.mark.share(3)
def test_every_setting(setting, small_tiles):
    logits = varied_rows(2600)
    assert_as_stock(logits, **options_for(setting, logits))


@pytest.mark.quick
@pytest.mark.parametrize("setting", ["greedy with a penalty", "all", "all but top-k"])
@pytest.mark.parametrize(
    ("vocab", "dtype"), [(1, torch.float32), (129, torch.float16), (4104, torch.float32), (9001, torch.bfloat16)]
)
def test_sizes_and_dtypes(setting, vocab, dtype):
    logits = varied_rows(vocab, dtype)[:3]
    assert_as_stock(logits, **options_for(setting, logits))


@pytest.mark.parametrize(
    "view", [lambda x: x[:, 1], lambda x: x[:, 0, 1:], lambda x: x[:, 0, ::2], lambda x: x[0, :1].expand(3, -1)]
)
def test_strides(view):
    logits = view(randn(3, 2, 400, dtype=torch.bfloat16))
    options = options_for("all", logits)
    options["previous_tokens"] = options["previous_tokens"].T.contiguous().T[:, ::2]
    assert_as_stock(logits, **options)


@pytest.mark.parametrize("top_k", [None, 3])
@pytest.mark.parametrize(("top_p", "kept"), [(0.5, 4), (0.3, 3), (0.25, 2), (1e-9, 1)])
@pytest.mark.share(3)
def test_top_p_keeps_the_last_of_a_group_of_ties(top_k, top_p, kept):
    tied = [3, 4, 127, 128, 200, 300, 301, 390]
    logits = torch.full((24, 400), -INF, device=DEVICE)
    logits[:, tied] = tensor([0.0, -0.0] * 4)
    assert set(tw.nn.sample(logits, top_k=top_k, top_p=top_p, generator=seeded(1)).tolist()) == set(tied[-kept:])


@pytest.mark.parametrize("setting", ["top-k", "top-p", "usual"])
def test_a_constant_row(setting, small_tiles):
    assert_as_stock(torch.zeros(2, 1203, device=DEVICE), **SETTINGS[setting])


def test_top_k_finds_values_of_every_magnitude():
    logits = torch.logspace(-30, 0, 600, device=DEVICE)[torch.randperm(600)] * tensor([[1.0], [-1.0]])
    assert_as_stock(logits, top_k=300, top_p=0.013)
    assert_as_stock(logits.masked_fill(logits.abs() < 0.1, torch.finfo().min), top_k=300)


def test_greedy_is_argmax_and_draws_nothing():
    logits = torch.zeros(5, 700, device=DEVICE)
    logits[0, [130, 131, 600]], logits[1, [300, 650]], logits[2], logits[3, [200, 500]] = 1, NAN, -INF, INF
    logits[1, 5] = INF
    assert_as_stock(logits, temperature=0)
    assert tw.nn.sample(logits, temperature=0).tolist() == [130, 300, 0, 200, 0]


def test_the_penalty_reaches_exactly_the_previous_tokens():
    vocab = 5000
    logits, order = -1 - torch.rand(2, vocab, device=DEVICE), torch.randperm(vocab, device=DEVICE)
    previous = torch.stack([order[1:], order[:-1]])
    beyond = tensor([[vocab, 2**32 + int(order[0])]] * 2)
    options = {"temperature": 0, "repetition_penalty": 3, "previous_tokens": torch.cat([previous, beyond], 1)}
    assert tw.nn.sample(logits, **options).tolist() == order[[0, -1]].tolist()
    assert_as_stock(logits, top_k=3, repetition_penalty=3.0, previous_tokens=previous[:, :0])


def test_the_default_generator_an_empty_batch_and_a_gradient():
    logits, results = randn(3, 300).requires_grad_(), []
    for function in (tw.nn.sample, stock_sample):
        torch.manual_seed(3)
        results.append([function(logits[:0]).tolist(), function(logits).tolist(), randn(2).tolist()])
    assert results[0] == results[1]


@pytest.mark.parametrize("setting", ["plain", "top-p", "all"])
def test_the_kernels_own_noise(setting, monkeypatch):
    seed, offset, logits = 2**64 - 3, 2**34 - 4, varied_rows(1500)
    generator, options = model.OffsetGenerator(seed, offset), options_for(setting, logits)
    monkeypatch.setattr(philox, "reserve", lambda x, _: philox.advance(generator, x.numel(), resident_blocks=3))
    noise = model.exponential(model.words(logits.numel(), seed, offset, 768)).view(logits.shape).to(DEVICE)
    with sorting_as_on_a_gpu():
        expected = (bench.stock_scores(logits, **options).softmax(1) / noise).argmax(1)
    assert tw.nn.sample(logits, **options).tolist() == expected.tolist()


def test_a_gpu_multiplies_by_the_reciprocal():
    """Two neighbouring floats can tie after one way of dividing and not after the other."""
    low = 1.5 + torch.arange(64) * 2.0**-23
    logits = torch.stack([low, low.nextafter(low + 1)], 1)
    expected = (logits * (1 / 1.3)).argmax(1)
    assert not torch.equal(expected, (logits / 1.3).argmax(1))
    options = {"repetition_penalty": 1.3, "previous_tokens": tensor([[0, 1]]).expand(64, 2)}
    with with_target(replace(current_device().target, device_type="cuda")):
        assert tw.nn.sample(logits.to(DEVICE), temperature=0, **options).tolist() == expected.tolist()


def test_options_and_lengths_share_binaries_and_plans():
    logits, previous = randn(2, 4096, dtype=torch.bfloat16), torch.zeros(2, 5000, dtype=torch.int64, device=DEVICE)

    def run(length, **options):
        tw.nn.sample(logits, **options | {"previous_tokens": previous[:, :length]})

    with standing_in(DryDevice(SM90)) as device:
        for length in (2, 3, 4):
            run(length, repetition_penalty=1.1)
        run(2), run(2, temperature=0), run(2, temperature=0, repetition_penalty=1.1)
        native.load().set_audit(False)
        with mock.patch.object(Op, "plan", side_effect=AssertionError("planned again")):
            for options in SETTINGS.values():
                run(2, **options)
            for length in (16, 17, 4999):
                run(length, repetition_penalty=1.2, top_k=length)
        run(0, repetition_penalty=1.1), run(1, repetition_penalty=1.1), tw.nn.sample(logits[:1, :1024])
    assert len({native.load().variant_key(launch) for launch in device.launches}) == 3


@pytest.mark.parametrize("target", [pytest.param("sm90", marks=spills_on_later_tritons), "gfx942"])
@pytest.mark.share(1)
def test_it_compiles_without_spills(target):
    def step(logits, previous):
        return tw.nn.sample(logits, repetition_penalty=1.1, previous_tokens=previous)

    logits, previous = torch.empty(32, 128256, dtype=torch.bfloat16), torch.empty(32, 9, dtype=torch.int64)
    assert {kernel.spills for kernel in tw.compile(step, logits, previous, target=target)} == {0}


BAD_ROWS = {
    "NaN": "x[1, 200] = torch.nan; tw.nn.sample(x, top_k=5)",
    "+inf": "x[1, 200] = torch.inf; tw.nn.sample(x, top_p=0.9)",
    "only -inf": "x[1] = -torch.inf; tw.nn.sample(x)",
    "a negative token": "tw.nn.sample(x, repetition_penalty=2, previous_tokens=x.long() - 1)",
}


@pytest.mark.parametrize("name", BAD_ROWS)
def test_a_bad_row_fails_a_device_assertion(name):
    code = f"import torch, tilewright as tw; x = torch.zeros(2, 300, device='{DEVICE}'); {BAD_ROWS[name]}.tolist()"
    if ON_GPU:  # the assertion ends the CUDA context
        result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert result.returncode and "assert" in (result.stdout + result.stderr).lower()
    else:
        with pytest.raises(RuntimeError, match="device-side assert"):
            exec(code, {})


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"logits": [1.0]}, TypeError, "logits must be a tensor"),
        ({"logits": torch.zeros(2, 5).double()}, TypeError, "logits must be bfloat16"),
        ({"logits": torch.zeros(5)}, ValueError, r"\[B, V\]"),
        ({"logits": torch.zeros(2, 0)}, ValueError, "V from 1"),
        ({"temperature": -1}, ValueError, "temperature must be 0 or from"),
        ({"temperature": NAN}, ValueError, "temperature"),
        ({"temperature": None}, TypeError, "temperature must be a number"),
        ({"temperature": torch.zeros(2)}, TypeError, "temperature must be a number"),
        ({"top_k": -1}, ValueError, "top_k cannot be negative"),
        ({"top_k": 2.0}, TypeError, "top_k must be an int"),
        ({"top_p": 1.5}, ValueError, "top_p must be from 0 to 1"),
        ({"min_p": -0.1}, ValueError, "min_p must be from 0 to 1"),
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty must be"),
        ({"repetition_penalty": 1.2}, ValueError, "needs previous_tokens"),
        ({"previous_tokens": torch.zeros(2, 3).int()}, TypeError, "must be int64"),
        ({"previous_tokens": torch.zeros(3, 3).long()}, ValueError, r"must be \[2, T\]"),
        ({"previous_tokens": torch.zeros(2, 3, device="meta").long()}, ValueError, "must be on cpu"),
        ({"generator": 0}, TypeError, "must be a torch.Generator"),
    ],
)
def test_a_bad_argument_raises_before_any_draw(given, error, words):
    state = torch.get_rng_state()
    with pytest.raises(error, match=words):
        tw.nn.sample(**{"logits": torch.zeros(2, 5)} | given)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_compiled_graph_draws_anew_on_every_run():
    logits, options = randn(3, 300), SETTINGS["usual"]
    compiled = torch.compile(lambda x: tw.nn.sample(x, **options), fullgraph=True, backend="aot_eager")
    results = []
    for function in (compiled, partial(stock_sample, **options)):
        torch.manual_seed(3)
        results.append([function(logits).tolist() for _ in range(2)])
    assert results[0] == results[1]


@pytest.mark.gpu
@every_setting
@pytest.mark.parametrize(("copies", "vocab"), [(1, 50257), (7, 128256), (2, 262144)])
def test_real_vocabularies(setting, copies, vocab):
    logits = torch.cat([varied_rows(vocab) for _ in range(copies)])
    assert_as_stock(logits, draws=3, **options_for(setting, logits))
    assert_as_stock(logits[:1], draws=3, **options_for(setting, logits[:1]))


@pytest.mark.gpu
@pytest.mark.parametrize("setting", ["usual", "top-p"])
def test_a_cuda_graph_draws_as_eager_calls_do(setting):
    logits, graph = varied_rows(32000), torch.cuda.CUDAGraph()
    tw.nn.sample(logits, **SETTINGS[setting])
    with torch.cuda.graph(graph):
        tokens = tw.nn.sample(logits, **SETTINGS[setting])
    torch.manual_seed(3)
    replayed = [graph.replay() or tokens.tolist() for _ in range(3)]
    torch.manual_seed(3)
    assert replayed == [stock_sample(logits, **SETTINGS[setting]).tolist() for _ in range(3)]


@pytest.mark.gpu
def test_it_never_syncs_and_refuses_a_cpu_generator():
    logits = varied_rows(32000)
    options = options_for("all", logits)
    torch.cuda.set_sync_debug_mode("error")
    try:
        tw.nn.sample(logits, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with pytest.raises(ValueError, match="the generator is for cpu"):
        tw.nn.sample(logits, generator=torch.Generator())
