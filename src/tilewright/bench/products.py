"""Times our products against cuBLAS under each setting of the switch, and a fused one against stock's operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F

from tilewright.bench import runner
from tilewright.bench.model_products import BENCHMARKED, Product
from tilewright.bench.runner import Row
from tilewright.bench.workloads import Data
from tilewright.operators.matmul import matmul
from tilewright.tuning import timing
from tilewright.tuning.timing import Call

_LINEARS = [
    Product(*sizes, "nt")
    for sizes in [
        (1, 4096, 4096),
        (16, 14336, 4096),
        (128, 4096, 14336),
        (1024, 4096, 4096),
        (4096, 4096, 4096),
        (8192, 14336, 4096),
    ]
]
SWIGLU = Product(4096, 2 * 8192, 2048, "nt")
_TURNS = 3  # a long product runs at the power limit, so its time drifts
_HOST_MATTERS_BELOW = 50  # microseconds on the GPU


def _against_cublas(products: Sequence[Product], group: str) -> Iterator[Row]:
    """A row's own times are for mode="all"."""
    for product in products:
        call = partial(torch.matmul, *product.operands(Data("cuda")))
        gpu = partial(runner.in_turns, partial(timing.gpu_time, call, 9), turns=_TURNS)
        served = runner.check(str(product), call, "all", "cuda")[1]
        row = Row(group, str(product), *gpu("all"), served)
        x, w, out = *call.args, call()
        row.ceiling_share = runner.floor_us(x.nbytes + w.nbytes + out.nbytes, 2 * out.numel() * product.k) / row.ours_us
        row.figures["batch invariant, µs"] = gpu("all", batch_invariant=True)
        served = runner.check(row.name, call, "fast", "cuda")[1]
        name = f"fast mode ({'ours' if served else 'declined'})"
        row.figures[f"{name}, µs"] = gpu("fast")
        if row.stock_us < _HOST_MATTERS_BELOW:
            row.figures[f"{name}, host µs"] = runner.in_turns(partial(timing.wall_time, [call] * 100), "fast", turns=15)
        yield row


def swiglu_calls(new: Data) -> tuple[Call, Call]:
    """Stock's, and ours."""
    x, w = SWIGLU.operands(new)

    def stock() -> torch.Tensor:
        gate, up = (x @ w).chunk(2, -1)
        return F.silu(gate) * up

    return stock, partial(matmul, x, w, activation="swiglu")


def _swiglu(group: str) -> Iterator[Row]:
    stock, ours = swiglu_calls(Data("cuda"))
    runner.compare(group, ours(), stock())
    row = Row(group, f"linear {SWIGLU} with SwiGLU", timing.gpu_time(stock), timing.gpu_time(ours))
    row.stock_peak_bytes, row.ours_peak_bytes = runner.peak_bytes(stock), runner.peak_bytes(ours)
    yield row


GROUPS: dict[str, Callable[[str], Iterator[Row]]] = {
    "gemm": partial(_against_cublas, _LINEARS),
    "products": partial(_against_cublas, BENCHMARKED),
    "swiglu": _swiglu,
}
