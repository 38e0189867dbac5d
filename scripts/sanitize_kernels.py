"""Runs each kernel family once at small, awkward sizes, for `compute-sanitizer --tool memcheck` or `racecheck`.

It fails if a call is declined, or if some kernel of the package is never launched.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import aten_cases
import declared_cases
import torch
import torch.nn.functional as F
from declared_cases import train
from target_matrix import entry_points

import tilewright as tw
from tilewright.operators.fp8.product import Product
from tilewright.operators.packed_linear import packed_linear
from tilewright.operators.packed_weight import PackedWeight
from tilewright.runtime.device import DEVICES, current_device
from tilewright.tuning.timing import synchronize

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def new(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """Made on the host, so that only our kernels run on the GPU."""
    return torch.rand(shape).to(dtype).to(DEVICE)


def ids(below: int, *shape: int) -> torch.Tensor:
    return torch.randint(below, shape).to(DEVICE)


def has_warpgroups() -> bool:
    return current_device(DEVICE).target.has_warpgroups


def attention_in_gluon() -> None:
    """Only a call that fills a Hopper GPU reaches these kernels."""
    for depth, boundaries in [
        (64, None),
        (128, torch.tensor([0, 131, 771]).to(DEVICE)),
        (256, None),
    ] * has_warpgroups():
        call = partial(tw.nn.attention, causal=depth > 64, cu_seqlens_q=boundaries)
        train(call, new(1, 21, 771, depth), new(1, 7, 771, depth), new(1, 7, 771, depth))


def products_in_gluon() -> None:
    if not has_warpgroups():
        return
    tw.matmul(new(333, 4104), new(4104, 520), new(520), block_m=128, block_n=192, stream_k=True)
    tw.matmul(new(3, 264, 200).mT, new(3, 264, 328), block_m=208, block_n=128)
    with tw.gemm.constraints(block_m=192, block_n=192, realign=False):
        layer = partial(tw.moe.experts, ids=ids(5, 300, 2), weights=new(300, 2))
        train(layer, new(300, 136), new(5, 400, 136), new(5, 136, 200))


def low_precision_in_gluon() -> None:
    """Rows of scales end inside a word."""
    if not has_warpgroups():
        return
    fp8, int4 = torch.float8_e4m3fn, PackedWeight(ids(2**31, 328, 44).int(), new(328, 11))
    mxfp4 = PackedWeight(ids(256, 328, 11, 16).byte(), ids(9, 328, 11).byte())
    with tw.gemm.constraints(warp_specialized=True):
        for weight in (int4, mxfp4):
            packed_linear(new(333, 352), weight), packed_linear(new(13, 352), weight)
        x, w = new(333, 384, dtype=fp8), new(520, 384, dtype=fp8)
        x_scales, w_scales = new(3, 333, dtype=torch.float32).mT, new(5, 3, dtype=torch.float32)
        Product.call(x, x_scales, w, w_scales, None, None, None, torch.bfloat16)


ATEN: dict[str, Callable[[], object]] = {
    "pointwise": lambda: (F.gelu(new(4099)), new(37, 131)[:, 1::2] + new(65), new(263, 517).t().contiguous()),
    "reductions": lambda: (new(300_007).sum(), new(1031, 67).mean(0), new(37, 131).max(1), new(5, 1031).var(1)),
    "softmax": lambda: [train(lambda x: x.softmax(1), new(*shape)) for shape in ((37, 131), (2, 70_001), (263, 9001))],
    "layer_norm": lambda: train(lambda x, w, b: F.layer_norm(x, (1000,), w, b), new(1031, 1000), new(1000), new(1000)),
    "group_norm": lambda: train(lambda x, w: F.group_norm(x, 3, w), new(2, 9, 37), new(9)),
    "foreach": lambda: (torch._foreach_neg([new(9), new(4099)]), torch._foreach_norm([new(9), new(70_001)])),
    "nll_loss": lambda: train(lambda x: F.nll_loss(x, ids(5, 37)), new(37, 5)),
    "rearranging": lambda: (torch.cat([new(9, 67), new(9, 5)], 1), new(9, 67).flip(0), new(9, 67).tril()),
    "embedding": lambda: train(lambda table: F.embedding(ids(37, 131), table), new(37, 67)),
    "indexing": lambda: (new(9, 67).index_add_(0, ids(9, 5), new(5, 67)), new(9, 67).gather(1, ids(67, 9, 5))),
    "scans": lambda: (new(70_001).cumsum(0), new(37, 131).cumsum(0), new(37, 131).cumsum(1)),
    "sort": lambda: (new(5, 37).sort(), new(2, 4099).sort()),
    "attention in Gluon": attention_in_gluon,
    "products in Gluon": products_in_gluon,
    "low precision in Gluon": low_precision_in_gluon,
    "topk": lambda: (new(37, 31).topk(2), new(3, 20_001).topk(7)),
}
ATEN |= {name: partial(case, aten_cases.Maker(DEVICE)) for name, case in aten_cases.CASES.items()}
CASES = [*ATEN, *declared_cases.CASES]


def run(case: str) -> tuple[list[str], set[str]]:
    """What was declined, and the kernels that this process has launched."""
    torch.manual_seed(0)
    function = ATEN[case] if case in ATEN else declared_cases.prepared(case, DEVICE)
    with tw.enabled("all", device=DEVICE):
        function()
    synchronize()
    report = tw.report(reset=True)
    print(f"{case}: {sum(report.ran.values())} calls, {report.compiles} kernels", flush=True)
    reasons = {op: ", ".join(why) for op, why in report.reasons.items() if op not in ("_to_copy", "copy_")}  # uploads
    declined = [f"{case}: {op} is declined: {why}" for op, why in reasons.items()]
    return declined, {_name(launch.kernel.fn) for device in DEVICES.values() for launch, _ in device._variants.values()}


def _name(function: Any) -> str:
    return f"{function.__module__}.{function.__name__}"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, metavar="CASE")
    parser.add_argument("--jobs", type=int, default=1, help="processes, to fill Triton's cache before a sanitized run")
    given = parser.parse_args(argv)
    if given.jobs > 1:
        with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("spawn")) as pool:
            results = list(pool.map(run, given.cases or reversed(CASES)))  # the slow compiles first
    else:
        results = list(map(run, given.cases or CASES))
    failures = [failure for declined, _ in results for failure in declined]
    if not given.cases:
        missing = set(map(_name, entry_points())).difference(*[launched for _, launched in results])
        failures += [
            f"no case launches {name}" for name in sorted(missing) if has_warpgroups() or ".hopper." not in name
        ]
    print("\n".join(f"FAIL: {failure}" for failure in failures) or "Every case ran on our kernels")
    return bool(failures)


if __name__ == "__main__":
    # The allocator's large blocks would hide an access past a tensor's end. It reads this when it first allocates.
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    sys.exit(main())
