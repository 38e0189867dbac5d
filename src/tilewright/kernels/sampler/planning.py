"""Launches the sampler's kernels. Only the logits' dtype and alignment choose their binaries."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton.language as tl

from tilewright.core import Multiple, Number, Planner, Scalar, Spec, are_multiples, cdiv
from tilewright.kernels.hints import ONE
from tilewright.kernels.lang.grid import launch_tiles
from tilewright.kernels.lang.philox import PhiloxState
from tilewright.kernels.sampler.choice_kernel import tilewright_choose_token
from tilewright.kernels.sampler.rows import GROUP, WORD_BITS, WORDS_PER_GROUP, Sampling
from tilewright.kernels.sampler.summary_kernels import tilewright_mark_seen, tilewright_summarize_groups

MAX_VOCAB = 2**29  # offsets within a row's workspace are int32
# A score must be rounded before the top score is subtracted from it, or the top token's weight would not be 1.
_NO_FMA = (("enable_fp_fusion", False),)


class Options(NamedTuple):
    temperature: Number
    top_k: Number
    tail: Number  # 1 - top_p
    min_p: Number
    penalty: Number


class Tiles(NamedTuple):
    summary_groups: int = 32  # of one program
    race_groups: int = 8  # in one of its steps, if it runs races
    summary_warps: int = 4
    block: int = 2048
    list_block: int = 512
    choice_groups: int = 64
    choice_threads: int = 512


TILES = Tiles()


def launch(
    p: Planner, out: Spec, logits: Spec, previous: Spec | None, noise: Spec | None, state: PhiloxState, options: Options
) -> None:
    """Without `noise`, the kernels compute it from `state`, which holds Numbers."""
    call, tiles, batch = _describe(p, logits, previous is not None, noise, state, options), TILES, logits.shape[0]
    choice_warps = cdiv(tiles.choice_threads, p.target.warp_size)
    if previous:
        strides = tuple([Scalar(stride, torch.int64) for stride in previous.strides])
        arguments = call, previous, strides, previous.shape[1]
        launch_tiles(p, tilewright_mark_seen, batch, *arguments, BLOCK=tiles.block, num_warps=choice_warps)
    blocks = cdiv(call.groups, tiles.summary_groups)
    launch_tiles(
        p,
        tilewright_summarize_groups,
        batch * blocks,
        *(call, blocks),
        GROUPS=tiles.summary_groups,
        RACE_GROUPS=tiles.race_groups,
        num_warps=tiles.summary_warps,
        options=_NO_FMA,
    )
    launch_tiles(
        p,
        tilewright_choose_token,
        batch,
        *(call, out),
        BLOCK=tiles.block,
        LIST_BLOCK=tiles.list_block,
        GROUPS=tiles.choice_groups,
        num_warps=choice_warps,
        options=_NO_FMA,
    )


def _describe(
    p: Planner, logits: Spec, has_penalty: bool, noise: Spec | None, state: PhiloxState, options: Options
) -> Sampling:
    groups = cdiv(logits.shape[1], GROUP.value)
    pitch = cdiv(groups, WORD_BITS.value) * WORD_BITS.value
    workspace = p.empty((logits.shape[0], pitch * WORDS_PER_GROUP.value), torch.float32)
    return Sampling(
        logits,
        *_layout(p, logits),
        groups=groups,
        floats=workspace,
        ints=workspace.reinterpret(torch.int32),
        pitch=Multiple(pitch, WORD_BITS.value),
        noise=noise or workspace,
        has_noise=Scalar(noise is not None, torch.bool),
        state=PhiloxState(*map(Scalar, state, (torch.int64, torch.int64, torch.int32))),
        has_penalty=Scalar(has_penalty, torch.bool),
        penalty=Scalar(options.penalty, torch.float32),
        inverse_penalty=Scalar(options.penalty._replace(inverted=True), torch.float32),
        temperature=Scalar(options.temperature, torch.float32),
        inverse_temperature=Scalar(options.temperature._replace(inverted=True), torch.float32),
        top_k=Scalar(options.top_k, torch.int32),
        tail=Scalar(options.tail, torch.float32),
        min_p=Scalar(options.min_p, torch.float32),
        divides=tl.constexpr(p.target.device_type == "cpu"),
        fast_log=tl.constexpr(p.target.backend == "cuda"),
    )


def _layout(p: Planner, logits: Spec) -> tuple[Any, Any, Any]:
    """The two strides and the row's length, hinted for vector loads if they allow them."""
    (row_stride, token_stride), vocab = logits.strides, logits.shape[1]
    width = p.target.vector_bytes // logits.dtype.itemsize
    if token_stride == 1 and logits.aligned and are_multiples(width, row_stride, vocab):
        return Multiple(row_stride, width), ONE, Multiple(vocab, width)
    return Scalar(row_stride, torch.int64), ONE if token_stride == 1 else Scalar(token_stride, torch.int64), vocab
