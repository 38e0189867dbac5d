"""How the Gluon kernel divides a tile among its warpgroups, and a wave among its programs. It imports no Gluon.

The left operand has 64 lines for each consumer. The right one's come in pieces, because the width of a matrix
instruction is a power of two in Gluon: 208 is 16, 64 and 128. A tile is `swapped` if the weights are on the left.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

from tilewright.core import cdiv
from tilewright.core.sizes import maximum, minimum
from tilewright.kernels.gemm.config import GemmConfig
from tilewright.kernels.gemm.problem import Layout, Problem

WARPGROUP_LINES = 64
CHUNK = 64  # the most lines of a piece that are stored at once
LEFT_LINES = (64, 128, 192)
# Of a consumer's thread and of the producer's, by the number of consumers. An SM has 512 for a thread of each role.
_REGISTERS = {1: (232, 56), 2: (232, 40), 3: (160, 32)}
_COPYING_REGISTERS = {1: (232, 56), 2: (224, 56), 3: (152, 56)}
_OTHER_REGISTERS = 30  # of a consumer, beside its sums and the chunks that it holds
_BARRIER_BYTES = 1024
_LEAST_AREA_IN_REGISTERS = 22_000  # in a smaller tile, the other consumers do not cover the wait for them
_MOST_PARTS = 8  # a tile's last program adds them one after another
# In bytes of K: the time in which a helper hands on its sums, and the least saving that is worth a tail.
_HANDING_DEPTH, _LEAST_SAVED_DEPTH = 896, 384
# A tile's last part is longer by the time that an SM takes to load so much, in which the others' sums arrive.
_LEAD_BYTES = 270_000


class Geometry(NamedTuple):
    swapped: bool
    consumers: int
    pieces: tuple[int, ...]  # their widths, rising
    chunks: tuple[int, ...]  # the widths in which the results are stored
    gathers: bool  # the producer loads x's rows through an index
    promotes: bool
    left_in_registers: bool
    copying_warps: int
    registers: tuple[int, int]
    spare_registers: int  # of a consumer's thread while it multiplies
    slot_bytes: int  # of one more staging buffer for each consumer
    shared_bytes: int  # with one buffer for each width of chunk


def has_weights_left(problem: Problem, config: GemmConfig) -> bool:
    """Packed ones always are, since only the left operand can be in registers."""
    return problem.is_packed or config.block_m not in LEFT_LINES


def sides(problem: Problem, config: GemmConfig) -> tuple[int, int]:
    """A tile's lines of the left operand, and of the right one."""
    return (config.block_n, config.block_m) if has_weights_left(problem, config) else (config.block_m, config.block_n)


def transposed_operands(problem: Problem, config: GemmConfig) -> tuple[bool, bool]:
    """Whether x, and whether w, must be copied to run along K.

    The matrix units transpose only 16-bit operands. A left operand of TF32 is transposed on its way to registers.
    """
    size, swapped = problem.dtype.itemsize, has_weights_left(problem, config)
    x, w = [size != 2 and layout is Layout.LINE_MAJOR for layout in (problem.x, problem.w)]
    return x and (size == 1 or swapped), w and (size == 1 or not swapped)


def geometry_of(problem: Problem, config: GemmConfig) -> Geometry:
    return _geometry(problem._replace(m=1, n=1, k=1, batch=1, groups=0, expected=0, scattered=0), config)


@cache
def _geometry(kind: Problem, config: GemmConfig) -> Geometry:
    """Sizes play no part, so `kind` is a problem without them."""
    (left, right), swapped = sides(kind, config), has_weights_left(kind, config)
    size, out_size, consumers = kind.dtype.itemsize, kind.out_dtype.itemsize, left // WARPGROUP_LINES
    gathers, promotes = kind.gathered and not config.realign, kind.is_exact_fp8
    # ptxas refuses an instruction whose sums outnumber a thread's even share of the registers.
    widest = 128 if promotes or consumers > 2 else 256
    if swapped and kind.has_ragged_rows:  # so that a group's last tile can leave one out
        widest = 128
    pieces = (*[width for width in (16, 32, 64, 128) if right % widest & width], *[widest] * (right // widest))
    halves_right = kind.gated and not swapped
    results = [width // (1 + halves_right) for width in pieces]
    most = min(CHUNK, results[0]) if halves_right else CHUNK  # each width of chunk takes a buffer
    chunks = tuple([min(width, most) for width in results for _ in range(cdiv(width, most))])
    registers = (_COPYING_REGISTERS if gathers or kind.is_packed else _REGISTERS)[consumers]
    turns_left = size == 4 and (kind.w if swapped else kind.x) is Layout.LINE_MAJOR
    # From shared memory, a narrow piece would spend its time on reading the left operand again.
    is_narrow = size == 2 and pieces[0] < CHUNK and left * right >= _LEAST_AREA_IN_REGISTERS
    in_registers = turns_left or is_narrow or kind.is_packed
    operand = (in_registers + kind.is_packed) * config.block_k * size // 8  # the next step's weights are decoded early
    spare = registers[0] - _OTHER_REGISTERS - operand - (right + promotes * pieces[-1]) // 2
    stage = left * _left_line_bytes(kind, config.block_k) + right * config.block_k * size
    result_line = left // (1 + (kind.gated and swapped)) * out_size
    shared = config.num_stages * stage + result_line * sum(set(chunks)) + _BARRIER_BYTES
    traits = gathers, promotes, in_registers, 2 if kind.is_packed else 4 if gathers else int(kind.block_scaled)
    return Geometry(swapped, consumers, pieces, chunks, *traits, registers, spare, result_line * chunks[-1], shared)


def _left_line_bytes(problem: Problem, depth: int) -> int:
    """Returns the bytes of one line in a stage. Packed weights may have two words of scales for every 32."""
    if problem.is_packed:
        return depth * problem.packing.bits // 8 + depth // 4
    return depth * problem.dtype.itemsize + 4 * problem.block_scaled


class Shares(NamedTuple):
    """How programs share the last wave of tiles. See stream_k.py."""

    whole_tiles: Any  # they come first
    tiles: Any
    parts: Any  # programs for each
    steps: Any  # of each part but the last
    last_steps: Any
    helpers: Any  # the first programs, which take the tails
    tail: Any  # steps


def shares_for(tiles: int, steps: int, config: GemmConfig, itemsize: int, sms: int) -> Shares:
    """Nothing here branches on a size, so that one general plan serves many."""
    depth = config.block_k * itemsize
    busy = max(config.block_m * config.block_n // WARPGROUP_LINES, config.block_m + config.block_n) * depth
    lead = minimum(round(_LEAD_BYTES / busy), steps // 4)
    whole, rest = (tiles - 1) // sms * sms, steps - lead
    shared = tiles - whole
    parts = maximum(minimum(minimum(sms // shared, _MOST_PARTS), rest // 2), 1)
    helpers = minimum(sms - parts * shared, shared)
    turns = cdiv(shared, maximum(helpers, 1))  # a helper must be through them when the parts end
    saved = rest // parts - cdiv(turns * (rest + cdiv(_HANDING_DEPTH, depth)), turns * parts + 1)
    helps = minimum(maximum(saved * depth // _LEAST_SAVED_DEPTH, 0), minimum(helpers, 1))  # 1 or 0
    each = helps * (rest // parts - saved) + (1 - helps) * minimum((rest + parts // 2) // parts, steps // parts)
    tail = helps * (rest - parts * each)
    return Shares(whole, shared, parts, each, steps - tail - (parts - 1) * each, helps * helpers, tail)
