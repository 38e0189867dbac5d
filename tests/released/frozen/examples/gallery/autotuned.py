"""Autotuners: a 2-D grid, a pruning hook, keys that only AMD has, heuristics, and parameters in an unusual order."""

import torch
import triton
import triton.language as tl

import tilewright as tw


def no_wider_than_the_matrix(configs, arguments, **keywords):
    columns = {**arguments, **keywords}["columns"]
    return [config for config in configs if config.kwargs["COLUMNS"] <= max(columns, 16)]


@triton.autotune(
    configs=[
        triton.Config({"ROWS": 32, "COLUMNS": 16}, num_warps=2),
        triton.Config({"ROWS": 16, "COLUMNS": 32, "waves_per_eu": 2, "matrix_instr_nonkdim": 16}),
        triton.Config({"ROWS": 4, "COLUMNS": 512}, num_warps=8),
    ],
    key=["columns"],
    prune_configs_by={"early_config_prune": no_wider_than_the_matrix},
)
@triton.jit
def outer_kernel(u, v, out, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    i = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    j = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    product = tl.load(u + i, i < rows) * tl.load(v + j, j < columns)
    tl.store(out + i * columns + j, product, (i < rows) & (j < columns))


@tw.kernel_op
def outer(u: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    rows, columns = u.numel(), v.numel()
    out = torch.empty((rows, columns), dtype=u.dtype, device=u.device)

    def grid(config):
        return triton.cdiv(rows, config["ROWS"]), triton.cdiv(columns, config["COLUMNS"])

    outer_kernel[grid](u.contiguous(), v.contiguous(), out, rows, columns)
    return out


@triton.autotune([triton.Config({"BLOCK": 256}), triton.Config({"BLOCK": 1024})], key=[])
@triton.heuristics({"WHOLE": lambda arguments: arguments["n"] % arguments["BLOCK"] == 0})
@triton.jit
def double_kernel(x, BLOCK: tl.constexpr, n, WHOLE: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if WHOLE:
        tl.store(x + i, 2 * tl.load(x + i))
    else:
        tl.store(x + i, 2 * tl.load(x + i, i < n), i < n)


@tw.kernel_op(mutates=["x"])
def double_in_place(x: torch.Tensor) -> None:
    """It needs no `restore_value`: what the autotuner's trial runs write is undone."""
    n = x.numel()
    double_kernel[lambda config: (triton.cdiv(n, config["BLOCK"]),)](n=n, x=x.view(-1))
