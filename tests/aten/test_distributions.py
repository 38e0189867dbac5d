"""On an NVIDIA GPU, PyTorch's own numbers. Everywhere, those of its loops as written in Python integers."""

import random
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, ON_GPU, current_device, ours, randn, run_ours, served, tensor
from support.philox import philox, words
from torch.utils.checkpoint import checkpoint

import tilewright as tw

on_nvidia = pytest.mark.skipif(not (ON_GPU and torch.version.cuda), reason="elsewhere PyTorch has another stream")
FLOATS = [torch.bfloat16, torch.float32, torch.float16, torch.float64]


def seeded(seed=7):
    """Seeds the default generator, and returns the Philox key that the next call will use."""
    torch.manual_seed(seed)
    if ON_GPU:
        return seed
    bits = np.random.RandomState(seed).randint(0, 2**32, 2, np.uint64)  # the CPU's generator is also a Mersenne twister
    return int(bits[0]) << 32 | int(bits[1])


def threads_for(count):
    target = current_device().target
    return min(-(-count // 256), target.random_blocks or 8 * target.cores) * 256


def uniforms(drawn):
    return torch.from_numpy(np.array(drawn, np.uint32).astype(np.float32) * np.float32(2**-32) + np.float32(2**-33))


def counter_of(key, thread, counter):
    return philox([counter, 0, thread, 0], divmod(key, 2**32)[::-1])


@pytest.mark.parametrize("count", [1, 300, 9000, 9001])
def test_fills_follow_the_grid_stride_loop(count):
    drawn, x = words(count, seeded(), 0, threads_for(count)), torch.empty(count, device=DEVICE)
    u = uniforms(drawn)
    for fill, expected in [
        (lambda: x.uniform_(-1, 3), u * 4 - 1),
        (lambda: x.bernoulli_(0.25), (u < 0.25).float()),
        (lambda: x.random_(-3, 50), torch.from_numpy(drawn % 53).float() - 3),
        (lambda: x.exponential_(2), -u.log() / 2),
    ]:
        seeded()
        torch.testing.assert_close(served(fill).cpu(), expected)


def test_a_normal_pair_is_box_muller():
    count = 4 * threads_for(10**9) if not ON_GPU else 200
    threads = threads_for(count)
    u = uniforms(words(4 * threads, seeded(), 0, threads)).double().view(2, 2, threads)
    radius, angle = (-2 * u[:, 0].log()).sqrt(), 2 * torch.pi * u[:, 1]
    expected = torch.stack([radius * angle.sin(), radius * angle.cos()], 1).flatten()[:count] * 2 + 1
    actual = served(torch.empty(count, device=DEVICE).normal_, 1, 2)
    torch.testing.assert_close(actual.cpu().double(), expected, atol=1e-4, rtol=1e-4)


def test_a_view_is_filled_in_the_order_of_its_memory():
    whole = torch.zeros(6, 20, device=DEVICE)
    key = seeded()
    served(whole[:, ::2].t().uniform_)
    assert torch.equal(whole[:, ::2].flatten().cpu(), uniforms(words(60, key, 0, 256))) and not whole[:, 1::2].any()


@pytest.mark.parametrize(
    ("dtype", "count", "run"), [(FLOATS[0], 20_000, 8), (FLOATS[1], 9004, 4), (FLOATS[0], 9002, 2)]
)
def test_dropout_takes_runs_of_neighbours(dtype, count, run):
    x, threads = randn(count, dtype=dtype), threads_for(count)
    x[::7] = torch.inf
    key = seeded()
    result, mask = served(torch.native_dropout, x, 0.25, True)
    places = random.Random(0).sample(range(count), 300)
    step_and_thread = [divmod(i // run, threads) for i in places]
    counters = [(t, step * -(-run // 4) + i % run // 4) for i, (step, t) in zip(places, step_and_thread)]
    expected = uniforms([counter_of(key, *at)[i % run % 4] for i, at in zip(places, counters)]) < 0.75
    assert torch.equal(mask[places].cpu(), expected)
    torch.testing.assert_close(result, (x.float() * mask / 0.75).to(dtype), equal_nan=True)


def test_dropouts_gradient_has_its_mask():
    x = randn(9, 33).t().requires_grad_()
    result, mask = served(torch.native_dropout, x, 0.5, True)
    assert result.stride() == mask.stride() == x.stride() and 0 < mask.sum() < mask.numel()
    assert torch.equal(served(torch.autograd.grad, result, x, torch.ones_like(x))[0], mask * 2.0)


def test_bernoulli_of_a_tensor_gives_each_quad_a_thread():
    probability = torch.rand(3, 1, device=DEVICE)
    key = seeded()
    actual = served(torch.empty(3, 7, device=DEVICE).bernoulli_, probability)
    u = uniforms([counter_of(key, i // 4, 0)[i % 4] for i in range(21)]).view(3, 7)
    assert torch.equal(actual.cpu(), (u <= probability.cpu()).float())


@pytest.mark.parametrize("draw", [torch.rand, torch.randn, lambda *a, **k: torch.randint(2**40, a, **k)])
def test_wide_numbers_have_their_distribution(draw):
    ours, stock = [
        run(draw, 6000, dtype=torch.float64, device=DEVICE) for run in (served, lambda f, *a, **k: f(*a, **k))
    ]
    ranks = torch.searchsorted(stock.sort()[0], ours.sort()[0]) - torch.arange(6000, device=DEVICE)
    assert ranks.abs().max() < 300 and len(ours.unique()) == 6000  # Kolmogorov and Smirnov's test, at 1e-6


def test_multinomial_takes_the_best_quotient():
    x = torch.rand(4, 500, device=DEVICE) * (torch.arange(500, device=DEVICE) % 3 > 0)
    noise = -uniforms(words(2000, seeded(), 0, threads_for(2000))).log().view(4, 500)
    assert torch.equal(served(torch.multinomial, x, 1).cpu(), (x.cpu() / noise).argmax(1, keepdim=True))


@pytest.mark.skipif(ON_GPU, reason="a device-side assertion ends the process's use of the GPU")
@pytest.mark.parametrize(("row", "text"), [([0.0, 0.0], "sum of"), ([1.0, -1.0], "< 0"), ([1.0, torch.nan], "nan")])
def test_multinomial_refuses_what_is_no_distribution(row, text):
    with pytest.raises(RuntimeError, match=text):
        run_ours(torch.multinomial, tensor([[1.0, 1.0], row]), 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.uniform_(1, 0),
        lambda x: x.half().uniform_(-6e4, 6e4),
        lambda x: x.normal_(0, -1),
        lambda x: torch.normal(x, x - 9),
        lambda x: x.exponential_(0),
        lambda x: x.bernoulli_(1.5),
        lambda x: x.random_(3, 3),
        lambda x: x.char().random_(0, 129),
        lambda x: x[:1].expand(5).uniform_(),
    ],
)
def test_bad_arguments_raise_and_leave_the_generator(call):
    x, state = randn(5), torch.get_device_module(DEVICE).get_rng_state if ON_GPU else torch.get_rng_state
    before = state()
    with pytest.raises(RuntimeError):
        run_ours(call, x)
    assert torch.equal(state(), before)


def test_an_explicit_generator_is_the_one_that_advances():
    generator, draws = torch.Generator(DEVICE), []
    for seed in (1, 1, 2):
        generator.manual_seed(seed)
        draws += [served(torch.randn, 9, generator=generator, device=DEVICE) for _ in range(2)]
    assert torch.equal(torch.stack(draws[:2]), torch.stack(draws[2:4])) and len(torch.cat(draws).unique()) == 36


def test_a_checkpoint_draws_the_same_numbers_again():
    x = randn(64).requires_grad_()
    with ours():
        result = checkpoint(lambda x: x * torch.rand_like(x), x, use_reentrant=False)
        result.sum().backward()
    assert torch.equal(result, x * x.grad) and tw.report().ran["uniform_"] >= 2


@pytest.mark.skipif(ON_GPU, reason="the CPU's stream is the one that we cannot match")
def test_fast_mode_leaves_another_stream_to_pytorch():
    tw.report(reset=True)
    with ours(mode="fast"):
        seeded()
        actual = torch.randn(9)
    seeded()
    assert torch.equal(actual, torch.randn(9)) and "NVIDIA" in str(tw.report().reasons["normal_"])


def _drawn_call(draw):
    """A function of a generator, at a drawn shape, layout and dtype."""
    most, rank = draw.choice([40, 3000, 300_000, 3_000_000]), draw.randint(1, 3)
    shape = [draw.randint(1, int(most ** (1 / rank))) * draw.choice([1, 1, 2, 8]) for _ in range(rank)]
    x = torch.rand(shape, device=DEVICE).to(draw.choice(FLOATS))
    x = draw.choice([x, x, x.transpose(0, -1), x[..., ::2]])
    a, b, high = draw.uniform(-3, 0), draw.uniform(0.1, 9), draw.choice([2, 1000, 2**28 - 1, 2**28, 2**45])
    rows = x.reshape(-1, x.shape[-1])[:, : 2**24] + 0.01
    return draw.choice(
        [
            lambda g: x.uniform_(a, b, generator=g),
            lambda g: torch.rand_like(x),
            lambda g: torch.randn_like(x),
            lambda g: x.normal_(a, b, generator=g),
            lambda g: torch.normal(x, x, generator=g),
            lambda g: x.exponential_(b, generator=g),
            lambda g: x.bernoulli_(b / 9, generator=g),
            lambda g: torch.bernoulli(x, generator=g),
            lambda g: torch.randint(-1, high - 1, shape, generator=g, device=DEVICE),
            lambda g: x.random_(generator=g),
            lambda g: F.dropout(x, b / 10),
            lambda g: F.dropout(x, 0.1),
            lambda g: torch.multinomial(rows, 1, generator=g),
        ]
    )


@on_nvidia
@pytest.mark.parametrize("seed", range(20))
def test_drawn_calls_give_pytorchs_bits_and_state(seed):
    draw = random.Random(seed)
    for number in range(50):
        call, generator = _drawn_call(draw), draw.choice([None, torch.Generator(DEVICE)])
        generators, key = [torch.cuda.default_generators[0], *filter(None, [generator])], draw.getrandbits(64)
        offset, outcomes = 4 * draw.getrandbits(draw.choice([1, 20, 40])), []
        for run in (served, lambda call, generator: call(generator)):
            for each in generators:
                each.manual_seed(key).set_offset(offset)
            outcomes.append((run(call, generator).clone(), [each.get_offset() for each in generators]))
        (actual, our_offsets), (expected, offsets) = outcomes
        where = f"call {number}, line {call.__code__.co_firstlineno}, {actual.dtype}{list(actual.shape)}"
        assert torch.equal(actual, expected) and actual.stride() == expected.stride() and our_offsets == offsets, where


@on_nvidia
def test_each_replay_of_a_graph_draws_what_eager_calls_would():
    x, graph = torch.ones(4096, device=DEVICE), torch.cuda.CUDAGraph()

    def step():
        return F.dropout(x, 0.5) + torch.randn_like(x)

    served(step)
    with ours(), torch.cuda.graph(graph):
        result = step()
    assert tw.report().ran["normal_"] == tw.report().ran["native_dropout"] == 2
    seeded()
    replayed = [graph.replay() or result.clone() for _ in range(3)]
    seeded()
    assert all(torch.equal(each, step()) for each in replayed)


def test_a_graphs_seed_is_not_loaded_over_its_own_address():
    (kernel,) = tw.compile(lambda: torch.empty(256).uniform_(), target="sm90", mode="all")
    loads = re.findall(r"ld\.global\.b64 \{ (%rd\d+) \}, \[ (%rd\d+)", kernel.stages["ptx"])
    assert len(loads) == 2 and all(result != address for result, address in loads)
