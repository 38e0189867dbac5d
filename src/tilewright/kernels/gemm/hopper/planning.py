"""Launches the Gluon product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tilewright.core import Planner, Spec, cdiv
from tilewright.core.sizes import minimum
from tilewright.kernels.gemm import activations, gates, matrices
from tilewright.kernels.gemm.epilogue import Epilogue, epilogue_arguments
from tilewright.kernels.gemm.heuristics.resources import most_row_tiles, step_count
from tilewright.kernels.gemm.hopper.form import form_for
from tilewright.kernels.gemm.hopper.geometry import (
    WARPGROUP_LINES,
    Geometry,
    geometry_of,
    shares_for,
    transposed_operands,
)
from tilewright.kernels.gemm.loads import RAGGED_LIMIT
from tilewright.kernels.gemm.matrices import Indexed, descriptor
from tilewright.kernels.gemm.packed import Packed
from tilewright.kernels.gemm.product import Product, group_arguments, operands_index_dtype, ragged_axes, tile_order
from tilewright.kernels.gemm.scatter import gather_rows
from tilewright.kernels.gemm.schedule import TileSchedule
from tilewright.kernels.lang.gluon import importing_gluon
from tilewright.kernels.pointwise.copying import new_counters


def obstacle(outputs: Sequence[Spec], weights: Sequence[Spec | Packed], epilogue: Epilogue) -> str | None:
    """What keeps a call from this kernel, of the things that its Problem does not show."""
    if epilogue.activation and epilogue.activation.__module__ != activations.__name__:
        return "cannot run a user's activation, which may call what Gluon lacks"
    if any([isinstance(w, Packed) and w.scales.dtype.itemsize < 4 and not w.scales_in_words for w in weights]):
        return "needs scales that start and end on whole words"
    if len(weights) > 1 and not matrices.can_pair(weights):
        return "needs a gate's weights interleaved, or as the halves of one column-major matrix"
    if not all([matrices.in_vectors(out) and out.dtype == outputs[0].dtype for out in outputs]):
        return "needs outputs of one dtype, with aligned rows"
    return None


def launch(p: Planner, product: Product, outputs: Sequence[Any], epilogue: Epilogue) -> None:
    with importing_gluon():
        from tilewright.kernels.gemm.hopper import kernel, stream_k

    problem, config = product.problem, product.config
    geometry, size = geometry_of(problem, config), problem.dtype.itemsize
    order = -1 if geometry.swapped else 1  # from rows and columns to left and right
    walk = 1 if problem.has_ragged_rows else order  # likewise, to the schedule's
    row_tiles, column_tiles = (most_row_tiles(problem, config.block_m), cdiv(problem.n, config.block_n))[::walk]
    tiles, steps = problem.batch * row_tiles * column_tiles, step_count(problem, config)
    programs, sharing = minimum(tiles, sms := p.target.cores - config.idle_sms), None
    if config.stream_k:
        shares = shares_for(tiles, steps, config, size, sms)
        slots = shares.tiles * shares.parts
        sums = p.empty((slots * config.block_m * config.block_n,), torch.float32)
        sharing = stream_k.Sharing(shares, sums, p.empty((slots * geometry.consumers,), torch.int64))
        programs = minimum(shares.whole_tiles + slots + shares.helpers, sms)

    is_one_matrix = problem.batch == 1 and not problem.groups and problem.m <= RAGGED_LIMIT.value
    shifted = is_one_matrix and not (geometry.swapped or problem.block_scaled)
    packed = first if isinstance(first := product.weights[0], Packed) else None
    left, right = _operands(p, product, geometry)
    form = form_for(
        geometry,
        len(outputs),
        problem.out_dtype.itemsize,
        (p.target.shared_bytes - geometry.shared_bytes) // geometry.slot_bytes,
        stages=config.num_stages,
        bits=8 * size,
        shifted=bool(shifted),
        depth=config.block_k,
        ragged_right=geometry.swapped and problem.has_ragged_rows,
        block_scaled=problem.block_scaled,
        gate="" if not problem.gated else "left" if packed else "halves" if len(product.weights) > 1 else "interleaved",
        left_k_major=geometry.gathers or left.k_major.value,
        right_k_major=right[0].k_major.value,
        wide_index=operands_index_dtype(*epilogue.terms, epilogue.row_scale, packed and packed.scales) is torch.int64,
        **(_packed_traits(packed, config.block_k) if packed else {}),
    )
    lines = WARPGROUP_LINES // (2 if form.gate == "left" else 1)
    blocks = [(lines, width)[::order] for width in form.chunk_widths]
    stores = [
        tuple([descriptor(out, *block, ragged=problem.has_ragged_rows or shifted) for out in outputs])
        for block in blocks
    ]
    groups, grouping = group_arguments(problem, product.groups, row_tiles)
    p.launch(
        kernel.gemm,
        (programs,),
        left,
        right,
        packed.argument(p.target) if packed else product.scales,
        epilogue_arguments(outputs, epilogue)._replace(outputs=tuple(stores)),
        TileSchedule(row_tiles, column_tiles, problem.batch, minimum(config.group_m, row_tiles), 1, steps),
        groups,
        groups and new_counters(p, 1),  # in a fixed order, uneven tiles drift apart and stop sharing operands in L2
        sharing,
        EPILOGUE=epilogue.function,
        ACTIVATION=epilogue.activation,
        ORDER=tile_order(
            *(config.block_m, config.block_n)[::walk], config.block_k, loop=True, batched=problem.batch > 1, **grouping
        ),
        FORM=form,
    )


def _packed_traits(w: Packed, depth: int) -> dict[str, int]:
    words = 2 if w.outer_scales or (w.has_zeros and w.scales.dtype.itemsize == 4) else 1
    return {"per_element": 8 if w.packing.bits == 4 else 1, "scale_words": words, "scale_runs": cdiv(depth, w.run)}


def _packed_descriptor(w: Packed, depth: int) -> Any:
    """TMA loads 8-bit weights as bytes, and 4-bit ones as 32-bit words."""
    stored = w.values
    if w.packing.bits == 4:
        (batch, rows, width), (across, down, _), depth = stored.shape, stored.strides, depth // 8
        stored = stored._replace(
            dtype=torch.uint32, shape=(batch, rows, width // 4), strides=(across // 4, down // 4, 1)
        )
    if not w.paired:
        return matrices.by_descriptor(stored, WARPGROUP_LINES, depth, None)
    gate, up = gates.weight_parts(stored, gated=True, interleaved=False)
    return matrices.by_paired_descriptor(gate, up, WARPGROUP_LINES, depth)  # type: ignore[arg-type]


def _operands(p: Planner, product: Product, geometry: Geometry) -> tuple[Any, tuple[Any, ...]]:
    problem, config, x, weights, *_ = product
    _, ragged = ragged_axes(problem.grouping, problem.block_scaled)
    turns_x, turns_w = transposed_operands(problem, config)
    specs = [matrices.realigned(p, w, ragged, turns_w or None) for w in weights if isinstance(w, Spec)]

    def by_descriptor(matrix: Spec, lines: int) -> Any:
        return matrices.by_descriptor(matrix, lines, config.block_k, ragged, tf32=problem.dtype is torch.float32)

    def in_pieces(first: Spec, second: Spec | None = None) -> tuple[Any, ...]:
        if second:
            return tuple(
                [matrices.by_paired_descriptor(first, second, n, config.block_k, False) for n in geometry.pieces]
            )
        return tuple([by_descriptor(first, lines) for lines in geometry.pieces])

    def left_weights() -> Any:
        w = weights[0]
        return (
            _packed_descriptor(w, config.block_k) if isinstance(w, Packed) else by_descriptor(specs[0], WARPGROUP_LINES)
        )

    if geometry.gathers:
        return matrices.by_pointer(p, x), in_pieces(*specs)
    x = matrices.realigned(p, gather_rows(p, x) if isinstance(x, Indexed) else x, ragged, turns_x or None)
    return (
        (left_weights(), in_pieces(x)) if geometry.swapped else (by_descriptor(x, WARPGROUP_LINES), in_pieces(*specs))
    )
