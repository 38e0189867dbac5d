"""Plans attention over a paged cache. The lengths are on the device, so no plan depends on them."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import triton.language as tl

from tilewright.core import Planner, Spec, cdiv
from tilewright.core.sizes import minimum
from tilewright.kernels.attention import forward_kernels
from tilewright.kernels.attention.launcher import Launcher
from tilewright.kernels.attention.pages import Pages, write_pages
from tilewright.kernels.attention.planning import launch_splits, results_of
from tilewright.kernels.attention.problem import AttentionProblem
from tilewright.kernels.attention.tiles import Pass, Tile
from tilewright.kernels.attention.views import index_view, piece_views, rows_view
from tilewright.kernels.lang.grid import capped_grid

LARGEST_PAGED_HEAD = 256
_DECODE_PROGRAMS_PER_SM = 4  # more than run at once, which evens out the requests' lengths
_MAX_SPLITS = 32
_MERGE_WARPS = 2
_WRITTEN_HEADS = 8


class PagedProblem(NamedTuple):
    attention: AttentionProblem  # its k and v are the cache's, as [pages, heads, page_size, head_dim]
    new_k: Spec
    new_v: Spec
    table: Spec
    table_starts: Spec
    lengths: Spec
    cu_seqlens: Spec | None


def paged_forward(p: Planner, problem: PagedProblem, out: Spec, sinks: Spec | None) -> None:
    if not out.numel:
        return
    writes_last = problem.attention.window is not None and problem.cu_seqlens is not None
    if not writes_last:
        _write(p, problem)
    _attend(p, problem, out, sinks, writes_last)
    if writes_last:
        _write(p, problem)


def _attend(p: Planner, problem: PagedProblem, out: Spec, sinks: Spec | None, reads_new: bool) -> None:
    attention, is_mixed = problem.attention, problem.cu_seqlens is not None
    if not is_mixed:
        attention, out = attention._replace(q=_as_batch(attention.q)), _as_batch(out)
    # Under batch invariance a token meets the same tiles whether it is decoded or is part of a prompt.
    decoding = not (is_mixed or p.policy.batch_invariant)
    launcher = Launcher(p, attention, decoding)
    tile = _paged_tile(launcher.tile(Pass.DECODE if decoding else Pass.FORWARD))
    pages = _pages(problem, tile.keys)
    if reads_new:
        one_load = tl.constexpr(p.target.gemm.measured or (p.target.interpreted and out.dtype.itemsize == 2))
        pages = pages._replace(new_k=piece_views(problem.new_k), new_v=rows_view(problem.new_v), one_load=one_load)
        tile = tile if one_load else replace(tile, stages=1)  # two loads would need twice the shared memory
    launcher.pages = pages
    batch, kv_heads, group, q_len, _ = attention.sizes
    heads = batch * kv_heads
    tiles = group * q_len // tile.rows + pages.requests + 1 if is_mixed else cdiv(group, tile.rows)
    splits = minimum(_DECODE_PROGRAMS_PER_SM * p.target.cores // (heads * tiles), _MAX_SPLITS) if decoding else 1
    if splits > 1:
        launch_splits(p, launcher, tile, heads, tiles, (out, None, sinks), splits, 0, _MERGE_WARPS)
    else:
        launcher.launch(forward_kernels.forward, tile, heads, tiles, results_of(out, None, sinks))


def _paged_tile(tile: Tile) -> Tile:
    """Triton gives half of the pipeline's stages to the table's load, on which the loads of K and V depend.

    A descriptor would also load the unwritten rows of a request's last page, and those may hold NaN.
    """
    return replace(tile, stages=2 * tile.stages - 1, by_tma=False)


def _write(p: Planner, problem: PagedProblem) -> None:
    _, heads, tokens, _ = problem.new_k.shape
    new = rows_view(problem.new_k), rows_view(problem.new_v)
    cache = rows_view(problem.attention.k), rows_view(problem.attention.v)
    grid = capped_grid(p, tokens)
    p.launch(write_pages, grid, new, cache, _pages(problem, 1), (tokens, heads), HEADS=_WRITTEN_HEADS)


def _pages(problem: PagedProblem, keys: int) -> Pages:
    (count, _, page_size, _), window = problem.attention.k.shape, problem.attention.window
    table, starts, lengths = map(index_view, (problem.table, problem.table_starts, problem.lengths))
    cu_seqlens = problem.cu_seqlens and index_view(problem.cu_seqlens)
    holds_tiles = int(page_size) % keys == 0 and (window or 0) % keys == 0
    sizes = problem.lengths.shape[0], problem.table.shape[0], count
    return Pages(
        table, starts, lengths, cu_seqlens, *sizes, window, tl.constexpr(int(page_size)), tl.constexpr(holds_tiles)
    )


def _as_batch(x: Spec) -> Spec:
    """[1, heads, tokens, head_dim] as [tokens, heads, 1, head_dim]."""
    (_, heads, tokens, head_dim), strides = x.shape, x.strides
    return x._replace(shape=(tokens, heads, 1, head_dim), strides=(strides[2], *strides[1:]))
