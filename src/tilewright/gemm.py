"""The GEMM planner: ask what it would choose, or pin its choices."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal, get_args

import torch

from tilewright import targets
from tilewright.core import InapplicableConstraint, Spec
from tilewright.core.dtypes import FLOATS, short_name
from tilewright.core.policy import Pins
from tilewright.kernels.gemm import GemmConfig, Grouping, Layout, Problem, as_pins
from tilewright.kernels.gemm.config import merged
from tilewright.kernels.gemm.heuristics.choices import with_consequences
from tilewright.kernels.gemm.heuristics.ranking import rank_under
from tilewright.kernels.gemm.matrices import LINES, in_vectors, layout_of, transposed
from tilewright.kernels.gemm.problem import default_out_dtype
from tilewright.runtime.ambient import current_pins, current_policy, pinned
from tilewright.runtime.device import current_device

__all__ = ["GemmConfig", "InapplicableConstraint", "constraints", "plan"]

_Order = Literal["row-major", "column-major", "unaligned"]


def plan(
    m: int,
    n: int,
    k: int,
    dtype: torch.dtype,
    *,
    target: targets.Target | str | None = None,
    batch: int = 1,
    x_layout: _Order = "row-major",
    w_layout: _Order = "row-major",
    out_dtype: torch.dtype | None = None,
    gated: bool = False,
    groups: int = 0,
    expected_tokens: int | None = None,
    gather: bool = False,
    scatter: int = 0,
    batch_invariant: bool = False,
    config: GemmConfig | None = None,
    **constraints: Any,
) -> GemmConfig:
    """Return the config that the planner picks for `x [m, k] @ w [k, n]`. It needs no GPU, and compiles nothing.

    The config is the portable kernel's, which serves any call, unless a pin such as `warp_specialized=True` asks for
    Hopper's. A real call may differ: it prefers a winner stored by `tilewright tune`, and takes the next config if one
    exceeds shared memory once it is compiled.

    Args:
        m: The rows of x, over all groups.
        n: The columns of w. It counts both halves of a gate.
        k: The length of each sum.
        dtype: That of x and w.
        target: An architecture, card or profile. None is this machine's accelerator, or sm90 if there is none.
        batch: The number of such products in the call.
        x_layout: `"row-major"`, `"column-major"` or `"unaligned"`. Sizes that break alignment are noticed either way.
        w_layout: The same for w. The weight of an `nn.Linear` is `"column-major"`.
        out_dtype: As for `matmul`.
        gated: Whether an activation halves the width.
        groups: How many groups share the rows, each with its own w. The next three arguments need it.
        expected_tokens: As for `matmul`.
        gather: As for `matmul`.
        scatter: The number of slots that each token sums.
        batch_invariant: As for `enable`.
        config: Pins every field.
        **constraints: Fields to pin, on top of those of the enclosing `constraints` blocks.
    """
    policy = current_policy("all", bool(batch_invariant))
    pins = merged(policy.pins, as_pins(config, constraints))
    chip = _target(target)
    expected, scatter = expected_tokens or 0, 1 if scatter is True else scatter or 0
    sizes = {"m": m, "n": n, "k": k, "batch": batch, "groups": groups, "expected_tokens": expected, "scatter": scatter}
    for name, size in sizes.items():
        if type(size) is not int or size < 0:
            raise ValueError(f"{name} must be an integer that is not negative, not {size!r}")
    if not groups and (expected or gather or scatter):
        raise ValueError("expected_tokens, gather and scatter need groups")
    if groups and batch != 1:
        raise ValueError(f"a product with groups has no batch, and batch is {batch}")
    if gated and n % 2:
        raise ValueError(f"a gated product needs an even n, not {n}")
    if _dtype("dtype", dtype) not in (FLOATS | chip.gemm.fp8_dtypes) - chip.missing_dtypes:
        raise ValueError(f"{chip.name} cannot multiply {short_name(dtype)}")
    out_dtype = default_out_dtype(dtype) if out_dtype is None else _dtype("out_dtype", out_dtype)
    if out_dtype not in FLOATS:
        raise ValueError(f"out_dtype must be a float of 16 to 64 bits, not {short_name(out_dtype)}")

    width = n // 2 if gated else n
    x, w = _matrix(m, k, dtype, x_layout), _matrix(k, n, dtype, w_layout).narrow(2, n - width, width)
    tf32 = dtype is torch.float32 and chip.gemm.has_tf32 and policy.tf32
    layouts: tuple[Layout, Layout] = layout_of(x, LINES if groups else None), layout_of(transposed(w))
    out_aligned = in_vectors(_matrix(m, width, out_dtype, "row-major"))
    problem = Problem(m, n, k, dtype, out_dtype, batch, *layouts, out_aligned, bool(gated), tf32)
    if groups:
        problem = problem._replace(
            grouping=Grouping.ROWS, groups=groups, expected=min(expected, m), gathered=bool(gather), scattered=scatter
        )
    if not with_consequences(dict(pins)).get("warp_specialized"):
        pins = merged(pins, (("warp_specialized", False),)) if chip.has_warpgroups else pins
    return rank_under(policy, problem, chip, pins).candidates[0].config


def constraints(config: GemmConfig | None = None, **pins: Any) -> AbstractContextManager[None]:
    """Pin fields of `GemmConfig` for a `with` block, in `tw.matmul` and in the PyTorch products that are served.

    The planner chooses the other fields. A block holds for its own thread and for the backward passes that start inside
    it. Blocks nest, and the innermost pin of a field wins. Open a block outside a compiled function.

    An unknown name raises at once, with an error that is both a `TypeError` and a `ValueError`. A pin that cannot hold
    for a product raises `InapplicableConstraint`.

    Example:
        ```python
        x = torch.ones(64, 256, device=device)
        with tw.gemm.constraints(block_m=32, split_k=2):
            assert (tw.matmul(x, x.t()) == 256).all()
            config = tw.gemm.plan(4096, 4096, 4096, torch.bfloat16, target="mi300x", split_k=1)
        assert (config.block_m, config.split_k) == (32, 1)
        ```
    """
    return _scope(as_pins(config, pins))


@contextmanager
def _scope(pins: Pins) -> Iterator[None]:
    with pinned(merged(current_pins(), pins)):
        yield


def _target(target: targets.Target | str | None) -> targets.Target:
    if isinstance(target, targets.Target):
        return target
    if isinstance(target, str):
        return targets.named(target)
    if target is not None:
        raise TypeError(f"target must be a Target or a name such as 'h100', not {target!r}")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return targets.SM90
    return current_device(accelerator.type).target


def _dtype(name: str, dtype: object) -> torch.dtype:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name} must be a torch.dtype, such as torch.bfloat16, not {dtype!r}")
    return dtype


def _matrix(rows: int, columns: int, dtype: torch.dtype, order: _Order) -> Spec:
    if order not in get_args(_Order):
        raise ValueError(f"a layout is one of {get_args(_Order)}, not {order!r}")
    strides = (0, 1, rows) if order == "column-major" else (0, columns, 1)
    return Spec(0, dtype, (1, rows, columns), strides, aligned=order != "unaligned")
