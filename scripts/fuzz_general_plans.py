"""Compares general plans with the exact planner, on calls whose sizes change at random. It needs no GPU.

Nothing is compiled or run. The native module plans each call both ways, and raises if any field differs.
"""

from __future__ import annotations

import argparse
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright import targets
from tilewright.compiler.variant import Variant
from tilewright.operators.glu import merged_glu
from tilewright.runtime import native
from tilewright.runtime.device import DEVICES, Device
from tilewright.runtime.override import OVERRIDES

_MOST_ELEMENTS = 2**26  # no page is ever touched, so this bounds only address space
_CALLS_IN_A_ROUND = 200  # a round keeps to one family, dtype and mode, so that its general plans are used
_SETTINGS: list[dict[str, Any]] = [{"mode": "fast"}, {"mode": "fast"}, {"mode": "all"}, {"batch_invariant": True}]


class DryDevice(Device):
    def missing_binary(self, launch: Any) -> None:
        return None

    def _load(self, variant: Variant) -> Any:
        return native.load().python_launcher(lambda grid, words: None)


class Draw:
    def __init__(self, random: Random) -> None:
        self.random, self.dtype = random, random.choice([torch.bfloat16, torch.bfloat16, torch.float32])

    def size(self, most: int = 4096) -> int:
        """Log-uniform, and often at or beside a power of two, where planners change their minds."""
        size = int(most ** self.random.random())
        return max(
            self.random.choice([size, size, size // 8 * 8, *[2 ** size.bit_length() // 2 + d for d in (-1, 0, 1)]]), 1
        )

    def __call__(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        if torch.Size(shape).numel() > _MOST_ELEMENTS:
            raise MemoryError
        return torch.empty(shape, dtype=dtype or self.dtype)

    def view(self, *shape: int) -> Tensor:
        """Mostly contiguous, and otherwise transposed, sliced or expanded."""
        kind = self.random.random()
        if kind < 0.1 and len(shape) > 1:
            return self(*shape[:-2], shape[-1], shape[-2]).mT
        if kind < 0.2:
            extra = self.random.choice([1, 8, 64])
            return self(*shape[:-1], shape[-1] + extra).narrow(-1, self.random.choice([0, extra]), shape[-1])
        return self(1, *shape[1:]).expand(shape) if kind < 0.25 else self(*shape)

    def rows(self) -> Tensor:
        return self.view(self.size(32), self.size(512), self.size())

    def images(self, channels: int = 16) -> Tensor:
        x = self(self.size(8), 7 + self.size(40), 7 + self.size(40), channels).permute(0, 3, 1, 2)
        return self.random.choice([x, self(*x.shape)])

    def tokens(self, width: int) -> Tensor:
        return self(self.size(8), self.size(), width)

    def heads(self, batch: int, heads: int, length: int, size: int = 64) -> Tensor:
        return self(batch, length, heads, size).transpose(1, 2)


def train(function: Callable[..., Any], *inputs: Tensor) -> None:
    results = function(*[x.requires_grad_() for x in inputs])
    results = [results] if isinstance(results, Tensor) else results
    torch.autograd.grad(results, inputs, [torch.empty_like(x) for x in results])


def _attention(new: Draw, function: Callable[..., Tensor], mask_dtype: torch.dtype | None) -> None:
    batch, keys = new.size(16), new.size(2048)
    queries = new.random.choice([1, keys])
    mask = new.random.choice([None, new(batch, 1, queries, keys, dtype=mask_dtype)])
    inputs = new.heads(batch, 8, queries), new.heads(batch, 8, keys), new.heads(batch, 8, keys)
    train(lambda *heads: function(*heads, mask), *inputs)


def _packed_attention(new: Draw) -> None:
    queries, boundaries = new.size(), new(new.size(64) + 1, dtype=torch.int32)
    keys, window = new.random.choice([queries, new.size()]), new.random.choice([None, new.size(512)])
    causal = new.random.random() < 0.5
    depth, value_depth = new.random.choice([(192, 128), (512, 512)])
    inputs = new(1, 8, queries, depth), new(1, 2, keys, depth), new(1, 2, keys, value_depth)
    train(
        lambda *heads: tw.nn.attention(*heads, causal=causal, window=window, softcap=30.0, cu_seqlens_q=boundaries),
        *inputs,
    )


def _long_attention(new: Draw) -> None:
    """Long enough for Hopper's own kernels."""
    batch, length, size = new.size(4), 400 + new.size(), new.random.choice([64, 128, 256])
    boundaries = new.random.choice([None, new(new.size(8) + 1, dtype=torch.int32)]) if batch == 1 else None
    inputs = [new.heads(batch, heads, length, size) for heads in (14, 2, 2)]
    train(lambda *heads: tw.nn.attention(*heads, causal=True, cu_seqlens_q=boundaries), *inputs)


def _rope(new: Draw, **options: Any) -> None:
    batch, length = new.size(16), new.size()
    angles = [new(1, length, options.get("rotary_dim", 64)) for _ in range(2)]
    train(lambda q, k: tw.nn.rope(q, k, *angles, **options), new.heads(batch, 8, length), new.heads(batch, 2, length))


def _cat(new: Draw) -> None:
    batch = new.size(16)
    torch.cat([new(batch, 8, new.size(), 64), new.heads(batch, 8, new.size(4))], 2)


def _experts(new: Draw) -> None:
    count = new.size()
    ids = new(count, 2, dtype=torch.int64)
    inputs = new(count, 128), new(count, 2), new(8, 256, 128), new(8, 128, 128)
    train(lambda x, scores, up, down: tw.moe.experts(x, up, down, ids, scores), *inputs)


FAMILIES: dict[str, Callable[[Draw], object]] = {
    "unary": lambda new: new.rows().exp(),
    "binary": lambda new: (x := new.rows()) + new.view(*x.shape[new.random.randrange(3) :]),
    "in place": lambda new: new(new.size(), new.size()).mul_(2),
    "cast": lambda new: new.rows().half(),
    "factories": lambda new: (torch.zeros(new.size(), new.size()), torch.arange(new.size(2**20))),
    "sum": lambda new: new.view(new.size(), new.size()).sum(new.random.choice([-1, -1, 0])),
    "mean": lambda new: new.rows().mean(-1, keepdim=True),
    "argmax": lambda new: new.view(new.size(64), new.size(2**18)).argmax(-1),
    "softmax": lambda new: train(lambda x: x.softmax(-1), new(new.size(), new.size(2**16))),
    "layer_norm": lambda new: train(lambda x, w: F.layer_norm(x, w.shape, w), new.tokens(768), new(768)),
    "cat": _cat,
    "embedding": lambda new: F.embedding(new(new.size(16), new.size(), dtype=torch.int64), new(1000, 256)),
    "cumsum": lambda new: new(new.size(16), new.size()).cumsum(-1),
    "sort": lambda new: new(new.size(16), new.size(2**16)).sort(),
    "random": lambda new: (
        new.view(new.size(), new.size()).contiguous().normal_(),
        torch.native_dropout(new.rows(), 0.1, True),
    ),
    "batch_norm": lambda new: train(lambda x, w: F.batch_norm(x, None, None, w, w, True), new.images(), new(16)),
    "pooling": lambda new: train(lambda x: F.adaptive_avg_pool2d(F.avg_pool2d(x, 3, 2, 1, True), 3), new.images()),
    "upsampling": lambda new: train(lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"), new.images()),
    "convolution": lambda new: train(lambda x, w: F.conv2d(x, w, None, 2, 1), new.images(), new(16, 16, 3, 3)),
    "depthwise": lambda new: train(lambda x, w: F.conv2d(x, w, None, 1, 2, 1, 16), new.images(), new(16, 1, 5, 5)),
    "mm": lambda new: F.linear(new.tokens(2048), new(new.random.choice([512, 8192]), 2048)),
    "sdpa": lambda new: _attention(new, F.scaled_dot_product_attention, None),
    "tw.attention": lambda new: _attention(new, tw.nn.attention, torch.bool),
    "tw.attention, packed": _packed_attention,
    "tw.attention, long": _long_attention,
    "tw.matmul": lambda new: tw.matmul(new(64 + new.size(512), 8192), new(1536, 8192).t()),
    "tw.rms_norm": lambda new: train(tw.nn.rms_norm, new.tokens(1024), new(1024)),
    "tw.swiglu": lambda new: train(tw.nn.swiglu, x := new.tokens(1024), torch.empty_like(x)),
    "tw.layer_norm": lambda new: train(tw.nn.layer_norm, new.tokens(768), new(768), new(768)),
    "tw.merged_glu": lambda new: train(lambda x: merged_glu(x, "swiglu"), new.tokens(1024)),
    "tw.rope": _rope,
    "tw.rotate": lambda new: _rope(new, interleaved=True, rotary_dim=32),
    "tw.route in groups": lambda new: train(
        lambda x: tw.moe.route(x, 2, groups=4, top_groups=2)[0], new(new.size(), 8)
    ),
    "tw.route": lambda new: train(lambda x: tw.moe.route(x, 2)[0], new(new.size(), 8)),
    "tw.experts": _experts,
}


@contextmanager
def planning_for(target: targets.Target) -> Iterator[None]:
    """CPU tensors are planned for as if on `target`, and every use of a general plan is audited."""
    module, before = native.load(), dict(DEVICES)
    DEVICES["cpu", -1] = DryDevice(target)
    module.clear_plans()
    audited = module.set_audit(True)
    stock = torch.library.Library("aten", "IMPL")  # a declined product would keep the CPU busy for seconds
    with warnings.catch_warnings(action="ignore"):
        stock.impl("mm", lambda x, w: x.new_empty(len(x), w.shape[1]), "CPU")
    try:
        yield
    finally:
        stock._destroy()
        module.set_audit(audited)
        DEVICES.clear()
        DEVICES.update(before)
        module.clear_plans()


def run_round(family: str, random: Random, calls: int, **settings: Any) -> tuple[int, int]:
    """Returns how many operator calls there were, and how many of them general plans served."""
    new, (_, hits) = Draw(random), native.load().general_counts()
    tw.report(reset=True)
    with tw.enabled(device="cpu", **settings):
        for _ in range(calls):
            try:
                FAMILIES[family](new)
            except MemoryError:
                continue
    report = tw.report()
    return sum(report.ran.values()) + sum(report.declined.values()), native.load().general_counts()[1] - hits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000, help="stop when general plans have served this many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", type=targets.named, default="sm90")
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=list(FAMILIES), metavar="FAMILY")
    options = parser.parse_args()
    random, calls, served = Random(options.seed), Counter[str](), Counter[str]()
    with planning_for(options.target):
        while served.total() < options.calls:
            for family in options.only:
                made, hits = run_round(family, random, _CALLS_IN_A_ROUND, **random.choice(_SETTINGS))
                calls[family], served[family] = calls[family] + made, served[family] + hits
    for family in options.only:
        print(f"{family:<14} {served[family]:>8,} of {calls[family]:>8,} calls")
    for override in OVERRIDES.values():
        if override.untraced:
            print(f"{override.op.name} was not traced: {override.untraced}", file=sys.stderr)
    print(f"{served.total():,} calls by {native.load().general_counts()[0]:,} general plans, and none differed")


if __name__ == "__main__":
    main()
