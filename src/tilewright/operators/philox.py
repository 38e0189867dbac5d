"""Reserves numbers from a CUDA generator as PyTorch's own kernels do, for `kernels/lang/philox.py` to compute."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from tilewright.core import cdiv
from tilewright.core.locks import fork_safe_lock
from tilewright.kernels.lang.philox import BLOCK, WORDS, PhiloxState, grid_threads
from tilewright.operators.tracing import is_traced

_MAX_ELEMENTS = 2**29  # PyTorch splits a launch whose float32 result has byte offsets beyond int32
_LOW_WORD = 2**32 - 1
_lock = fork_safe_lock()


def reserve(x: Tensor, generator: torch.Generator | None) -> PhiloxState | None:
    """Advances the generator as drawing a float32 for each element of `x` would, and returns the state to draw from.

    Returns None, and changes nothing, where the caller must let PyTorch draw: on a device with another generator, and
    in a traced or captured graph, which would repeat the same numbers on every run.
    """
    if not x.is_cuda or is_traced():
        return None
    index, count = x.get_device(), x.numel()
    resident = resident_blocks_on(index)
    if not resident or not 0 < count <= _MAX_ELEMENTS or torch.cuda.is_current_stream_capturing():
        return None
    if generator is None:
        generator = torch.cuda.default_generators[index]
    return advance(generator, count, resident)


def advance(generator: torch.Generator, count: int, resident_blocks: int, draws: int = 1) -> PhiloxState:
    """Takes `count` numbers, so many times over."""
    threads = grid_threads(count, resident_blocks)
    words = cdiv(count, threads * WORDS) * WORDS * draws
    with _lock:  # Python cannot take the generator's own mutex, so this excludes only our other calls
        seed, offset = generator.initial_seed(), generator.get_offset()
        generator.set_offset((offset + words) % 2**64)
    return PhiloxState(_signed(seed), _signed(offset), threads)


@contextmanager
def default_generator_aside(index: int) -> Iterator[None]:
    """For the start of a capture that draws nothing.

    PyTorch ties the default generator to a capture. Other threads cannot draw until it ends, or ever if it fails.
    """
    generator = torch.cuda.default_generators[index]
    stand_in = torch.Generator(generator.device)
    stand_in.seed()  # another thread may draw from it meanwhile, and must not get numbers that come again
    with _lock:
        state = generator.graphsafe_get_state()
        try:
            generator.graphsafe_set_state(stand_in)
            yield
        finally:
            generator.graphsafe_set_state(state)


@cache
def resident_blocks_on(index: int) -> int:
    """Zero if the GPU is not NVIDIA's."""
    if torch.version.cuda is None:
        return 0
    properties = torch.cuda.get_device_properties(index)
    return properties.multi_processor_count * (properties.max_threads_per_multi_processor // BLOCK)


def _signed(x: int) -> int:
    return x - 2**64 if x >= 2**63 else x


def reference_exponential(like: Tensor, state: PhiloxState) -> Tensor:
    """The float32 noise that `state` stands for, in plain PyTorch."""
    count = like.numel()
    if like.is_cuda and count and state.threads == grid_threads(count, resident_blocks_on(like.get_device())):
        generator = torch.Generator(like.device).manual_seed(state.seed % 2**64)
        generator.set_offset(state.offset % 2**64)
        return like.new_empty(like.shape, dtype=torch.float32).exponential_(generator=generator)
    index = torch.arange(count, device=like.device)
    step = index // state.threads
    uniform = reference_uniform(state, index % state.threads, step // WORDS, step % WORDS)
    return (-uniform.log()).clamp(min=2.0**-24).view(like.shape)


def reference_uniform(state: PhiloxState, thread: Tensor, counter: Tensor, place: Tensor) -> Tensor:
    """Of one word of a thread's counter since `state`. Products wrap in int64, which keeps the unsigned ones' bits."""
    counter = state.offset % 2**64 // WORDS + counter
    x = [counter & _LOW_WORD, counter >> 32, thread, torch.zeros_like(thread)]
    for n in range(10):
        k0, k1 = (state.seed + n * 0x9E3779B9) & _LOW_WORD, ((state.seed >> 32) + n * 0xBB67AE85) & _LOW_WORD
        first, second = x[0] * 0xD2511F53, x[2] * 0xCD9E8D57
        x = [word & _LOW_WORD for word in ((second >> 32) ^ x[1] ^ k0, second, (first >> 32) ^ x[3] ^ k1, first)]
    return torch.stack(x).gather(0, place[None])[0].float() * 2.0**-32 + 2.0**-33
