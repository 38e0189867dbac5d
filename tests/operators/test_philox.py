"""The Philox device functions and the reservation of their numbers, against a model of PyTorch's CUDA kernels."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from support import DEVICE, ON_GPU, tensor
from support import philox as model

import tilewright as tw
from tilewright.kernels.lang import philox as lang
from tilewright.operators import philox

H100_BLOCKS = 132 * 8
# Random123's known answers: the counter, the key and the result.
KNOWN = [
    "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
]


@triton.jit
def _block_kernel(given, out):
    counter, subsequence = tl.load(given).to(tl.uint64), tl.load(given + 1).to(tl.uint64)
    words = lang.philox(tl.load(given + 2).to(tl.uint64), subsequence, counter)
    for i in tl.static_range(4):
        tl.store(out + i, words[i].to(tl.int64))


@triton.jit
def _words_kernel(state, out, count):
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    word = lang.random_word(lang.PhiloxState(tl.load(state), tl.load(state + 1), tl.load(state + 2)), index)
    tl.store(out + index, word.to(tl.int64), index < count)


@triton.jit
def _exponential_kernel(words, out, count, FAST_LOG: tl.constexpr):
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(
        out + index, lang.exponential(tl.load(words + index, index < count).to(tl.uint32), FAST_LOG), index < count
    )


@tw.kernel_op
def philox_block(given: torch.Tensor) -> torch.Tensor:
    out = given.new_empty(4)
    _block_kernel[(1,)](given, out)
    return out


@tw.kernel_op
def philox_words(state: torch.Tensor, count: int) -> torch.Tensor:
    out = state.new_empty(count)
    _words_kernel[(triton.cdiv(count, 1024),)](state, out, count)
    return out


@tw.kernel_op
def philox_exponential(words: torch.Tensor, fast_log: bool) -> torch.Tensor:
    out = torch.empty_like(words, dtype=torch.float32)
    _exponential_kernel[(triton.cdiv(words.numel(), 1024),)](words, out, words.numel(), fast_log)
    return out


@pytest.mark.parametrize("line", KNOWN)
def test_the_published_answers(line):
    words = [int(word, 16) for word in line.split()]
    assert list(model.philox(words[:4], words[4:6])) == words[6:]
    assert philox_block(tensor(np.array(words[:6], np.uint32).view(np.int64))).tolist() == words[6:]


@pytest.mark.parametrize(("seed", "offset"), [(0, 0), (2**64 - 12345, 2**34 - 4), (7 << 32, 2**63 + 8)])
def test_each_element_gets_its_threads_word(seed, offset):
    count = 7001
    state = philox.advance(model.OffsetGenerator(seed, offset), count, resident_blocks=3)
    expected = model.words(count, seed, offset, threads=768)
    assert philox_words(tensor(state), count).tolist() == expected.tolist()
    torch.testing.assert_close(philox.reference_exponential(torch.empty(count), state), model.exponential(expected))


def test_the_noise_is_finite_and_never_zero():
    words = np.array([0, 1, 2**31, 2**32 - 1000, 2**32 - 256, 2**32 - 1], np.uint32)
    noise = philox_exponential(tensor(words.astype(np.int64)), False).cpu()
    torch.testing.assert_close(noise, model.exponential(words), atol=0, rtol=1e-6)
    assert noise[-2:].tolist() == [2**-24] * 2


@pytest.mark.parametrize(
    ("count", "threads", "advance"),
    [(1, 256, 4), (128256, 128256, 4), (4 * 270336, 270336, 4), (4 * 270336 + 1, 270336, 8), (2**23, 270336, 32)],
)
def test_the_grid_and_the_offset_on_an_h100(count, threads, advance):
    generator = model.OffsetGenerator(5, 12)
    assert philox.advance(generator, count, H100_BLOCKS) == (5, 12, threads)
    assert generator.offset == 12 + advance


def test_threads_never_reserve_the_same_numbers():
    class Slow(model.OffsetGenerator):
        def set_offset(self, offset):
            time.sleep(0.001)
            self.offset = offset

    generator = Slow(0)
    with ThreadPoolExecutor(8) as pool:
        offsets = pool.map(lambda _: philox.advance(generator, 1, H100_BLOCKS).offset, range(32))
    assert sorted(offsets) == list(range(0, 128, 4))


def test_the_cpu_has_nothing_to_reserve():
    assert philox.reserve(torch.empty(5), None) is None


@pytest.mark.gpu
@pytest.mark.skipif(ON_GPU and not torch.version.cuda, reason="needs NVIDIA's generator")
@pytest.mark.parametrize("count", [1, 1000, 128256, 1_200_001, 2**23])
def test_the_bits_and_the_state_are_those_of_exponential(count):
    ours, stock = [torch.Generator(DEVICE).manual_seed(2**63 + 11) for _ in range(2)]
    for _ in range(2):
        expected = torch.empty(count, device=DEVICE).exponential_(generator=stock)
        words = philox_words(tensor(philox.reserve(expected, ours)), count)
        assert torch.equal(philox_exponential(words, True), expected)
        assert torch.equal(ours.get_state(), stock.get_state())
