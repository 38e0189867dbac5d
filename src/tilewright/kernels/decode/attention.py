"""A new token's attention over the cache, with its QK-norm, its rotary embedding and the cache write."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache as memoized
from math import ceil
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.core import Planner, Scalar, Spec, cdiv
from tilewright.core.sizes import minimum
from tilewright.core.spec import ALIGNMENT
from tilewright.kernels.attention import forward_kernels, planning
from tilewright.kernels.attention.access import Rows, View, address, load_rows, locate_rows
from tilewright.kernels.attention.forward_kernels import softmax_step
from tilewright.kernels.attention.launcher import OPTIONS
from tilewright.kernels.attention.problem import AttentionProblem
from tilewright.kernels.attention.products import matmul
from tilewright.kernels.attention.softcap import capped
from tilewright.kernels.attention.tiles import Pass, padded, tile_for
from tilewright.kernels.attention.views import rows_view, view_of
from tilewright.kernels.decode.cache import Cache, Head, is_shown, load_tokens, locate, store_token
from tilewright.kernels.decode.norm import Norm, inverse_rms, normalized
from tilewright.kernels.lang.dependent_launch import release_successor, wait_for_predecessor
from tilewright.kernels.lang.math import LOG2_E

_PROGRAMS_PER_SM = 1.875
_MAX_SPLITS, _INVARIANT_SPLITS = 32, 8


class Token(NamedTuple):
    """Views of [batch, heads, 1, size], and what is still to be done to q and k."""

    q: Any
    k: Any
    v: Any
    rotary_q: Any  # for latent attention, where k is also the values and v is the keys' rotary part
    q_weight: Any
    k_weight: Any
    cos: Any  # [batch, angles]
    sin: Any


class RawHeads(NamedTuple):
    """Of q or k, before their norm and rotation. A part is empty if it is not needed."""

    features: Any  # each one, and then its partner in the rotation
    weights: Any  # of the norm, likewise
    angles: Any  # the cosines and the sines


@dataclass(frozen=True)
class Form:
    rows: int
    keys: int
    vector: int
    split: bool
    loops: bool  # the grid is smaller than the work
    rotary_dim: int
    interleaved: bool
    shares_angles: bool  # there is one for each pair of features


_form = memoized(Form)  # constants are told apart by identity


@triton.jit
def tilewright_cached_attention(
    token: Token,
    norm: Norm,
    cache: Cache,
    results: tl.tuple,  # Partials if the keys are split, and Results if not
    sizes: tl.tuple,
    scales: tl.tuple,
    programs: tl.tensor,
    FORM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_successor(PDL)
    if FORM.loops:
        for program in tl.range(tl.program_id(0), programs, tl.num_programs(0), num_stages=1):
            _attend(program, token, norm, cache, results, sizes, scales, FORM, PDL)
    else:
        _attend(tl.program_id(0), token, norm, cache, results, sizes, scales, FORM, PDL)


@triton.jit
def _attend(
    program: tl.tensor,
    token: Token,
    norm: Norm,
    cache: Cache,
    results: tl.tuple,
    sizes: tl.tuple,
    scales: tl.tuple,
    FORM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The splits depend on the row's own length, and never on the cache's capacity or on other rows."""
    ROWS: tl.constexpr = FORM.rows
    WIDTH: tl.constexpr = token.v.width if token.rotary_q is None else token.k.width
    splits, row_tiles = results.splits if FORM.split else 1, tl.cdiv(sizes.group, ROWS)
    kv_ids = sizes.batch * sizes.kv_heads
    kv_id, split = program // row_tiles % kv_ids, program // row_tiles // kv_ids  # the empty splits start last
    row = program % row_tiles * ROWS + tl.arange(0, ROWS)
    rows, valid = locate_rows(kv_id, tl.minimum(row, sizes.group - 1), sizes), row < sizes.group
    head = locate(cache, rows.batch, kv_id % sizes.kv_heads, FORM.vector)
    share = tl.cdiv(tl.cdiv(tl.maximum(head.position - head.begin, 0), FORM.keys), splits) * FORM.keys
    begin = head.begin + split * share
    end = tl.minimum(begin + share, head.position)
    has_new = (split == 0) & (head.begin <= head.position)
    if has_new | (begin < end):
        new = Rows(rows.batch, kv_id % sizes.kv_heads + tl.arange(0, 1), 0)
        stores = has_new & (program % row_tiles == 0)
        row_max, row_sum, acc = _sums(
            token, norm, cache, head, rows, new, begin, end, has_new, stores, scales, FORM, PDL
        )
    else:
        wait_for_predecessor(PDL)
        row_max, row_sum = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
        acc = tl.zeros((ROWS, WIDTH), tl.float32)
    if FORM.split:
        forward_kernels.store_partial(results, kv_id * sizes.group + row, split, valid, row_max, row_sum, acc)
    else:
        forward_kernels.finish(results, rows, valid, row_max, row_sum, acc)


@triton.jit
def _sums(
    token: Token,
    norm: Norm,
    cache: Cache,
    head: Head,
    rows: Rows,
    new: Rows,
    begin: tl.tensor,
    end: tl.tensor,
    has_new: tl.tensor,
    stores: tl.tensor,
    scales: tl.tuple,
    FORM: tl.constexpr,
    PDL: tl.constexpr,
) -> tl.tuple:
    """The online softmax over the cached keys from `begin` to `end`, and perhaps the new one."""
    KEYS: tl.constexpr = FORM.keys
    DTYPE: tl.constexpr = cache.memory.dtype.element_ty
    first_tile = _load_tile(token, cache, head, begin + tl.arange(0, KEYS), end)
    wait_for_predecessor(PDL)

    # These loads all come first, since the compiler moves none across the barriers of a norm.
    given_q = _load_heads(token.q, rows, token.q_weight, token, FORM)
    given_k, v = _load_heads(token.k, new, token.k_weight, token, FORM), load_rows(token.v, new)
    q, k = (_prepared(given_q, token.q, norm, FORM),), _prepared(given_k, token.k, norm, FORM)  # type: tl.tuple, tl.tensor
    product = tl.sum(q[0].to(tl.float32) * k.to(tl.float32), 1)
    if token.rotary_q is not None:
        q = q + (load_rows(token.rotary_q, rows),)
        product += tl.sum(q[1].to(tl.float32) * v.to(tl.float32), 1)
    store_token(cache, head.k, head.position, stores, k, token.k)
    store_token(cache, head.v, head.position, stores, v, token.v)

    # It starts from the new token, which is still in registers.
    row_max = tl.where(has_new, capped(product, scales[1], False) * scales[0], float("-inf"))
    row_sum = tl.where(row_max == float("-inf"), 0.0, 1.0)
    acc = tl.where(has_new, (v if token.rotary_q is None else k).to(tl.float32), 0.0) * row_sum[:, None]
    row_max, row_sum, acc = _add_tile(q, first_tile, row_max, row_sum, acc, scales, DTYPE)
    for start in range(begin + KEYS, end, KEYS):
        tile = _load_tile(token, cache, head, start + tl.arange(0, KEYS), end)
        row_max, row_sum, acc = _add_tile(q, tile, row_max, row_sum, acc, scales, DTYPE)
    return row_max, row_sum, acc


@triton.jit
def _load_tile(token: Token, cache: Cache, head: Head, position: tl.tensor, end: tl.tensor) -> tl.tuple:
    valid = position < end
    k = load_tokens(cache, head.k, head.page_start, position, valid, token.k)
    v = load_tokens(cache, head.v, head.page_start, position, valid, token.v)
    return k, v, is_shown(head, position, valid)


@triton.jit
def _add_tile(
    q: tl.tuple,
    tile: tl.tuple,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    scales: tl.tuple,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    k, v, shown = tile
    products = matmul(q[0], k.T)
    if len(q) == 2:
        products = matmul(q[1], v.T, products)
    scores = tl.where(shown[None, :], capped(products, scales[1], False) * scales[0], float("-inf"))
    row_max, p, alpha = softmax_step(scores, row_max, LOG2_E)
    acc = matmul(p.to(DTYPE), v if len(q) == 1 else k, acc * alpha[:, None])
    return row_max, tl.fma(row_sum, alpha, tl.sum(p, 1)), acc


@triton.jit
def _load_heads(x: View, rows: Rows, weight: tl.tensor | None, token: Token, FORM: tl.constexpr) -> RawHeads:
    """Each feature's partner is loaded again, so that no threads exchange any."""
    column = tl.arange(0, x.width)[None, :]
    features, weights, angles = (load_rows(x, rows),), (), ()  # type: tl.tuple, tl.tuple, tl.tuple
    if weight is not None:
        weights = (tl.load(weight + column, column < x.head_dim, 0.0),)
    if token.cos is not None:
        HALF: tl.constexpr = FORM.rotary_dim // 2
        turns = column < FORM.rotary_dim
        if FORM.interleaved:
            partner, pair = column ^ 1, column // 2
        else:
            partner, pair = (column + HALF) % FORM.rotary_dim, column % HALF
        features = features + (tl.load(address(x, rows)[:, None] + partner * x.strides[-1], turns, 0.0),)
        angle = (rows.batch, pair if FORM.shares_angles else column)
        angles = tl.load(address(token.cos, angle), turns, 0.0), tl.load(address(token.sin, angle), turns, 0.0)
        if weight is not None:
            weights = weights + (tl.load(weight + partner, turns, 0.0),)
    return RawHeads(features, weights, angles)


@triton.jit
def _prepared(heads: RawHeads, x: View, norm: Norm, FORM: tl.constexpr) -> tl.tensor:
    """Heads after their norm and rotation."""
    DTYPE: tl.constexpr = x.base.dtype.element_ty
    features = [each.to(tl.float32) for each in heads.features]  # type: tl.tuple
    if len(heads.weights) > 0:
        rstd, normed = inverse_rms(features[0] * features[0], x.head_dim, norm), ()  # type: tl.tensor, tl.tuple
        for i in tl.static_range(len(features)):
            normed = normed + (normalized(features[i], rstd, heads.weights[i], norm, DTYPE),)
        features = normed
    own, column = features[0], tl.arange(0, x.width)[None, :]
    if len(heads.angles) > 0:
        cos, sin = [each.to(tl.float32) for each in heads.angles]
        is_first = column % 2 == 0 if FORM.interleaved else column < FORM.rotary_dim // 2
        turned = tl.fma(own, cos, features[1] * tl.where(is_first, sin * -1.0, sin))
        own = tl.where(column < FORM.rotary_dim, turned, own)
    return own.to(DTYPE)


def vector_of(key_dim: int, value_dim: int, itemsize: int) -> int:
    """What the table's offsets and strides are multiples of."""
    vector = ALIGNMENT // itemsize
    return 1 if key_dim % vector or value_dim % vector else vector


def launch(
    p: Planner,
    problem: AttentionProblem,
    token: Token,
    norm: Norm,
    cache: Cache,
    out: Spec,
    sinks: Spec | None,
    rotation: tuple[int, bool],
) -> None:
    """`token` and `cache` hold Specs. `rotation` is how many features turn, and whether pairs are neighbours."""
    batch, kv_heads, group, _, _ = sizes = problem.sizes
    dims, itemsize = (int(token.k.shape[3]), int(token.v.shape[3])), token.q.dtype.itemsize
    tile = tile_for(Pass.DECODE, p.target, *map(padded, dims), itemsize, None, False, False)
    tiles = batch * kv_heads * cdiv(group, tile.rows)
    splits = _INVARIANT_SPLITS
    if not p.policy.batch_invariant:
        splits = minimum(cdiv(ceil(_PROGRAMS_PER_SM * p.target.cores), tiles), _MAX_SPLITS)
    if p.target.interpreted:  # where time goes by the count of programs
        splits = minimum(splits, 2)
    results: Any = planning.results_of(out, None, sinks)
    partials = planning.partials_for(p, out, splits) if splits > 1 else None

    heads = [x and rows_view(x) for x in token[:4]]
    angles = [x and view_of(x) for x in token[6:]]
    shares_angles = bool(token.cos and token.cos.shape[1] != rotation[0])
    # Offsets from these reach all of memory.
    memory, mask = [x._replace(small_storage=False) for x in (cache.memory, cache.mask.reinterpret(torch.int8))]
    programs = min(tiles * splits, p.target.max_grid[0])
    layout = tile.rows, tile.keys, vector_of(*dims, itemsize), bool(partials), programs < tiles * splits
    p.release_early()
    p.launch(
        tilewright_cached_attention,
        (programs,),
        Token._make([*heads, token.q_weight, token.k_weight, *angles]),
        norm,
        cache._replace(memory=memory, mask=mask, table=cache.table._replace(aligned=False)),
        partials or results,
        sizes,
        tuple([x if x is None else Scalar(x, torch.float32) for x in problem.scales]),
        tiles * splits,
        FORM=_form(*layout, *rotation, shares_angles),
        num_warps=tile.warps,
        options=(("num_stages", tile.stages), *OPTIONS),
    )
    if partials:
        planning.merge(p, partials, results, sizes, warps=_MAX_SPLITS // 16)
