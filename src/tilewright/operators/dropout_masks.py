"""Draws the masks of `F.dropout`: where it can as a state that a kernel computes them from, and else as tensors."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.compat import has_dispatch_modes, outside_modes
from tilewright.core import cdiv
from tilewright.core.spec import ALIGNMENT
from tilewright.kernels.lang.philox import BLOCK, WORDS, PhiloxState, grid_threads
from tilewright.kernels.lora import DropoutState
from tilewright.operators import philox
from tilewright.operators.tracing import is_traced

NO_STATE = DropoutState(0, 0, 1, WORDS)
_VECTORS = (WORDS, 2 * WORDS)
_MAX_ELEMENTS = 2**34  # a kernel counts groups of four in 32 bits
_PROBED_STEPS, _PROBED_STRIDE = 2, 1009


def draw_masks(x: Tensor, dtype: torch.dtype, rates: Sequence[float]) -> tuple[DropoutState, list[Tensor | None]]:
    """Advances the generator as `F.dropout(x.to(dtype), rate)` for each rate in turn would.

    Returns a state and no tensors, or a bool tensor for each rate but 0.
    """
    if not any(rates) or not x.numel():
        return NO_STATE, [None] * len(rates)
    if state := _reserve(x, dtype, sum(map(bool, rates))):
        return state, [None] * len(rates)
    if x.is_cuda:  # its kernel's order depends on the tensor's strides and address
        cast = x.detach().to(dtype)
        return NO_STATE, [torch.native_dropout(cast, rate, True)[1] if rate else None for rate in rates]
    ones = torch.ones_like(x, dtype=dtype)
    return NO_STATE, [F.dropout(ones, rate) != 0 if rate else None for rate in rates]


def _reserve(x: Tensor, dtype: torch.dtype, draws: int) -> DropoutState | None:
    """PyTorch's kernel walks a tensor in another order unless it is whole, aligned vectors."""
    if is_traced() or x.size(-1) % _VECTORS[-1] or not x.is_contiguous() or x.numel() >= _MAX_ELEMENTS:
        return None
    if x.is_meta:  # a dry run, where any state needs the same binaries
        return NO_STATE
    if has_dispatch_modes() and not torch.is_grad_enabled():  # a recorded decode step would repeat the state
        return None
    if not x.is_cuda or x.data_ptr() % ALIGNMENT or torch.cuda.is_current_stream_capturing():
        return None
    if not (vector := _vector_of(index := x.get_device(), dtype)):
        return None
    blocks = philox.resident_blocks_on(index)
    seed, offset, _ = philox.advance(torch.cuda.default_generators[index], x.numel(), blocks, draws)
    return DropoutState(seed, offset, blocks, vector)


@cache
def _vector_of(index: int, dtype: torch.dtype) -> int | None:
    """How many neighbours a thread of PyTorch's kernel takes. That depends on its release, so one draw is compared."""
    if not (blocks := philox.resident_blocks_on(index)):
        return None
    if not (vector := _probe(index, dtype, blocks)):
        message = f"Tilewright cannot compute the masks of torch {torch.__version__}'s dropout, so LoRA stores them"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return vector


def _probe(index: int, dtype: torch.dtype, blocks: int) -> int | None:
    count, generator = (_PROBED_STEPS * blocks + 1) * BLOCK * _VECTORS[-1], torch.cuda.default_generators[index]
    with outside_modes(), torch.random.fork_rng([index]):
        twin = torch.Generator(generator.device).set_state(generator.get_state())
        seed, offset, _ = philox.advance(twin, count, blocks)
        dropped = F.dropout(torch.ones(count, dtype=dtype, device=generator.device), 0.5)
        if generator.get_offset() != twin.get_offset():
            return None
        kept, places = dropped.cpu()[::_PROBED_STRIDE] != 0, torch.arange(0, count, _PROBED_STRIDE, device="cpu")
        states = [DropoutState(seed, offset, blocks, vector) for vector in _VECTORS]
        return next((x.vector for x in states if torch.equal(reference_kept(places, x, count, 0, 0.5), kept)), None)


def reference_kept(index: Tensor, state: DropoutState, count: int, earlier: int, p: float) -> Tensor:
    """In plain PyTorch, some elements of the mask that follows so many `earlier` ones."""
    seed, offset, resident_blocks, vector = state
    threads = grid_threads(count, resident_blocks)
    skipped, step = earlier * cdiv(count, threads * WORDS), index // vector // threads
    counter = skipped + (step * vector + index % vector) // WORDS
    uniform = philox.reference_uniform(
        PhiloxState(seed, offset, threads), index // vector % threads, counter, index % WORDS
    )
    return uniform < torch.tensor(1 - p, dtype=torch.float32, device="cpu")
