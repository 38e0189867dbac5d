"""What a binary of the Gluon kernel knows of its product."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from tilewright.kernels.gemm.hopper.geometry import WARPGROUP_LINES, Geometry

_MOST_SLOTS = 2  # of the widest chunks, for each consumer


@dataclass(frozen=True)
class Store:
    """The TMA store of one chunk of one output."""

    kind: int  # which of `Form.chunk_widths` it has
    slot: int  # among that width's staging buffers
    pending: int  # the stores since the last one from that buffer


@dataclass(frozen=True)
class Form:
    swapped: bool
    consumers: int
    registers: tuple[int, int]
    stages: int
    pieces: tuple[int, ...]
    offsets: tuple[int, ...]  # of the pieces, and then their end
    bits: int  # of an operand's element
    depth: int  # of a step
    gathers: bool
    copying_warps: int  # whose threads copy gathered rows or scales
    shifted: bool  # see `producer.first_line`
    promotes: bool  # each step's product is added to the sums in float32
    left_in_registers: bool
    overlaps_steps: bool
    gate: str  # a gate's two halves lie in a piece as "halves" or "interleaved", or in the "left" operand. Or ""
    left_k_major: bool
    right_k_major: bool
    chunk_offsets: tuple[int, ...]
    chunk_widths: tuple[int, ...]  # the different ones
    slots: tuple[int, ...]  # staging buffers for each of those
    stores: tuple[tuple[Store, ...], ...]  # by chunk and output
    stored_at_once: int  # the other chunks wait in registers, until the next tile's steps
    held: int
    wide_index: bool
    ragged_right: bool = False  # the groups' rows are the right operand's lines
    block_scaled: bool = False
    per_element: int = 1  # values of the left operand in each element that TMA loads
    scale_words: int = 0  # for each run of a line of packed weights
    scale_runs: int = 0  # in a step

    @property
    def is_packed(self) -> bool:
        return self.scale_words > 0


@cache  # constants are told apart by identity
def form_for(geometry: Geometry, outputs: int, out_size: int, spare_slots: int, **known: object) -> Form:
    chunks, widths = geometry.chunks, tuple(sorted(set(geometry.chunks)))
    widest = chunks.count(widths[-1])
    slots = (*[1] * (len(widths) - 1), min(1 + spare_slots, _MOST_SLOTS, widest * outputs))
    kinds = [widths.index(width) for width in chunks for _ in range(outputs)]
    buffers = [(kind, kinds[:n].count(kind) % slots[kind]) for n, kind in enumerate(kinds)]
    # The tile before has the same stores, so the search for a buffer's last use wraps around.
    stores = [Store(*buffer, (buffers[n:] + buffers[:n])[::-1].index(buffer)) for n, buffer in enumerate(buffers)]
    chunk_registers = WARPGROUP_LINES * widths[-1] * out_size // (128 * 4)
    # With several outputs or with scales, held chunks would make the epilogue spill.
    may_hold = outputs == 1 and not (known.get("scale_words") or known.get("block_scaled"))
    held = min(widest - slots[-1], geometry.spare_registers // chunk_registers) if may_hold else 0
    return Form(
        swapped=geometry.swapped,
        consumers=geometry.consumers,
        registers=geometry.registers,
        pieces=geometry.pieces,
        offsets=(0, *accumulate(geometry.pieces)),
        gathers=geometry.gathers,
        copying_warps=geometry.copying_warps,
        promotes=geometry.promotes,
        left_in_registers=geometry.left_in_registers,
        overlaps_steps=not (geometry.promotes or geometry.left_in_registers),
        chunk_offsets=(0, *accumulate(chunks)),
        chunk_widths=widths,
        slots=slots,
        stores=tuple([tuple(stores[n : n + outputs]) for n in range(0, len(stores), outputs)]),
        stored_at_once=len(chunks) - held,
        held=held,
        **known,  # type: ignore[arg-type]
    )
