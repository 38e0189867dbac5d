"""Times our GEMMs against cuBLAS under each setting of the switch, and a fused SwiGLU against stock's operators."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tilewright.bench import runner
from tilewright.bench.runner import Bench, Row
from tilewright.operators.matmul import matmul
from tilewright.tuning import timing

_TURNS = 3  # a long GEMM runs at the power limit, so its time drifts
_HOST_MATTERS_BELOW = 50  # microseconds on the GPU


class _Model(NamedTuple):
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int


_MODELS = {
    "Llama-1B": _Model(2048, 8192, 32, 8, 64, 128256),
    "Llama-8B": _Model(4096, 14336, 32, 8, 128, 128256),
    "Llama-70B": _Model(8192, 28672, 64, 8, 128, 128256),
    "Qwen2.5-7B": _Model(3584, 18944, 28, 4, 128, 152064),
    "Qwen3-0.6B": _Model(1024, 3072, 16, 8, 128, 151936),
    "Gemma2-2B": _Model(2304, 9216, 8, 4, 256, 256000),
    "Phi-3-mini": _Model(3072, 8192, 32, 32, 96, 32064),
    "gpt-oss-20b": _Model(2880, 2880, 64, 8, 64, 201088),
    "SmolLM2-135M": _Model(576, 1536, 9, 3, 64, 49152),
    "GPT-2": _Model(768, 3072, 12, 12, 64, 50257),
    "BERT": _Model(768, 3072, 12, 12, 64, 30522),
}
_KINDS = ("forward",) * 3 + ("dgrad", "wgrad", "batched")
_MOST_ELEMENTS = 2**29  # in any one tensor


class GemmShape(NamedTuple):
    m: int
    n: int
    k: int
    layout: str  # for x and w, "n" as stored or "t" transposed: a linear layer is "nt", its gradients "nn" and "tn"
    batch: int = 1

    def __str__(self) -> str:
        return f"{self.batch}*" * (self.batch > 1) + f"{self.m}x{self.n}x{self.k} {self.layout}"

    def operands(self, new: Callable[..., torch.Tensor]) -> tuple[torch.Tensor, ...]:
        batch = (self.batch,) if self.batch > 1 else ()
        shapes = [(self.m, self.k), (self.k, self.n)]
        return tuple(
            new(*batch, *shape) if order == "n" else new(*batch, *shape[::-1]).mT
            for shape, order in zip(shapes, self.layout)
        )


_LINEARS = [
    GemmShape(1, 4096, 4096, "nt"),
    GemmShape(16, 14336, 4096, "nt"),
    GemmShape(128, 4096, 14336, "nt"),
    GemmShape(1024, 4096, 4096, "nt"),
    GemmShape(4096, 4096, 4096, "nt"),
    GemmShape(8192, 14336, 4096, "nt"),
]


def model_shapes(seed: int, count: int) -> list[GemmShape]:
    """Distinct GEMMs of real models, drawn at random."""
    draw = random.Random(seed)
    found: dict[GemmShape, None] = {}
    while len(found) < count:
        shape = _draw(draw, _KINDS[len(found) % len(_KINDS)])
        if shape.batch * max(shape.m * shape.n, shape.m * shape.k, shape.n * shape.k) <= _MOST_ELEMENTS:
            found[shape] = None
    return list(found)


def mid_sized_shapes(seed: int, count: int) -> list[GemmShape]:
    """Those of `model_shapes` with an M from 49 to 8192, whose rows are whole vectors."""
    drawn = [shape for shape in model_shapes(seed, 3 * count) if 49 <= shape.m <= 8192]
    return [x for x in drawn if not (x.n % 8 or x.k % 8 or (x.layout == "tn" and x.m % 8))][-count:]


def _draw(draw: random.Random, kind: str) -> GemmShape:
    model = draw.choice(list(_MODELS.values()))

    def tokens(low: int, high: int) -> int:
        """A count from 2**low to 2**high, which is a power of two half the time."""
        return 2 ** draw.randint(low, high) if draw.random() < 0.5 else round(2 ** draw.uniform(low, high))

    if kind == "batched":  # the two GEMMs of attention
        batch, keys = model.heads * draw.choice([1, 2, 4, 8]), tokens(6, 11)
        queries, size = draw.choice([1, keys, keys]), model.head_dim
        return draw.choice([GemmShape(queries, keys, size, "nt", batch), GemmShape(queries, size, keys, "nn", batch)])
    hidden, inner, attention = model.hidden, model.intermediate, model.heads * model.head_dim
    fused = attention + 2 * model.kv_heads * model.head_dim
    layers = [(attention, hidden), (fused, hidden), (hidden, attention), (inner, hidden), (2 * inner, hidden)]
    outputs, inputs = draw.choice([*layers, (hidden, inner), (model.vocabulary, hidden)])
    if kind == "forward":
        return GemmShape(tokens(0, 14), outputs, inputs, "nt")
    rows = tokens(7, 14)
    return GemmShape(rows, inputs, outputs, "nn") if kind == "dgrad" else GemmShape(outputs, inputs, rows, "tn")


def linears(bench: Bench) -> Iterator[Row]:
    return _against_cublas(_LINEARS, bench)


def of_models(bench: Bench) -> Iterator[Row]:
    return _against_cublas(model_shapes(seed=0, count=60), bench)  # the cost model is fitted to other seeds


def aligned(bench: Bench) -> Iterator[Row]:
    return _against_cublas(mid_sized_shapes(bench.seed, 100), bench, other_settings=False)


def _against_cublas(shapes: Sequence[GemmShape], bench: Bench, other_settings: bool = True) -> Iterator[Row]:
    """A row's own times are for mode="all". The other settings are among its figures."""
    for shape in shapes:
        call = partial(torch.matmul, *shape.operands(bench.data()))
        gpu = partial(runner.in_turns, partial(timing.gpu_time, call, 9), turns=_TURNS, device=bench.device)
        served = runner.check(str(shape), call, "all", bench.device)[1]
        row = Row(bench.group, str(shape), *gpu("all"), served)
        x, w, out = *call.args, call()
        row.ceiling_share = runner.floor_us(x.nbytes + w.nbytes + out.nbytes, 2 * out.numel() * shape.k) / row.ours_us
        if other_settings:
            _add_other_settings(row, call, gpu, bench)
        yield row


def _add_other_settings(row: Row, call: timing.Timed, gpu: Callable[..., tuple[float, float]], bench: Bench) -> None:
    row.figures["batch invariant, µs"] = gpu("all", batch_invariant=True)
    served = runner.check(row.name, call, "fast", bench.device)[1]
    name = f"fast mode ({'ours' if served else 'declined'})"
    row.figures[f"{name}, µs"] = gpu("fast")
    if row.stock_us < _HOST_MATTERS_BELOW:
        host = partial(timing.wall_time, [call] * 100)
        row.figures[f"{name}, host µs"] = runner.in_turns(host, "fast", turns=15, device=bench.device)


def other_dtypes(bench: Bench) -> Iterator[Row]:
    """fp8's sums are exact, as they are by PyTorch's default."""
    one, before = torch.ones((), device=bench.device), torch.backends.cuda.matmul.fp32_precision
    kinds = [(name, layout) for name in ("tf32", "ieee") for layout in ("nt", "nn")] + [("fp8", "nt")]
    try:
        for kind, layout in kinds:
            shape, dtype = GemmShape(4096, 4096, 4096, layout), torch.float8_e4m3fn if kind == "fp8" else torch.float32
            x, w = shape.operands(lambda *sizes: torch.randn(sizes, device=bench.device).to(dtype))  # noqa: B023
            torch.backends.cuda.matmul.fp32_precision = "tf32" if kind == "tf32" else "ieee"
            scaled = partial(torch._scaled_mm, x, w, one, one, out_dtype=torch.bfloat16)
            call = scaled if kind == "fp8" else partial(torch.mm, x, w)
            name = f"{shape} {kind.replace('ieee', 'float32')}"
            served = runner.check(name, call, "all", bench.device)[1]
            times = runner.in_turns(partial(timing.gpu_time, call, 9), "all", turns=_TURNS, device=bench.device)
            yield Row(bench.group, name, *times, served)
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def swiglu(bench: Bench) -> Iterator[Row]:
    shape = GemmShape(4096, 2 * 8192, 2048, "nt")
    x, w = shape.operands(bench.data())

    def stock() -> torch.Tensor:
        gate, up = (x @ w).chunk(2, -1)
        return F.silu(gate) * up

    ours = partial(matmul, x, w, activation="swiglu")
    runner.compare(bench.group, ours(), stock())
    row = Row(bench.group, f"linear {shape} with SwiGLU", timing.gpu_time(stock), timing.gpu_time(ours))
    row.stock_peak_bytes, row.ours_peak_bytes = runner.peak_bytes(stock), runner.peak_bytes(ours)
    yield row
