"""Dot products, products with an activation or a scaling recipe, factories and assertions."""

from __future__ import annotations

import torch
from torch import Size
from torch.nn.functional import ScalingType

from fuzzing.draw import Draw
from fuzzing.rules import Arguments, rule
from tilewright.core import cdiv


@rule("dot", "vdot")
def _dot(d: Draw) -> Arguments:
    return dict.fromkeys(("self", "tensor", "other"), Size([d.size("length", d.elements)]))


@rule("_addmm_activation")
def _activated_product(d: Draw) -> Arguments:
    m, k, n = d.size("m"), d.size("k"), d.size("n")
    given = {
        "self": d.pick("addend", (Size([n]), Size([m, n])), costly=True),
        "mat1": Size([m, k]),
        "mat2": Size([k, n]),
    }
    return given | {name: d.pick(name, (1, 0.5), costly=True, usually=0.5) for name in ("alpha", "beta")}


@rule("_scaled_mm_v2")
def _product_by_recipe(d: Draw) -> Arguments:
    """PyTorch has block scales only on a GPU."""
    kind = d.pick("scales", ("tensor", "row", "block")[: 2 + (d.device != "cpu")], costly=True)
    m, n, k = d.size("m", least=1), 16 * d.size("n", 16, least=1), 16 * d.size("k", 8, least=1)
    m, k = (4 * m, 8 * k) if kind == "block" else (m, k)
    x, w = (d.random(name, (rows, k), torch.float8_e4m3fn) for name, rows in (("x", m), ("w", n)))
    forms: Arguments = {
        "tensor": ([ScalingType.TensorWise] * 2, [(), ()]),
        "row": ([ScalingType.RowWise] * 2, [(1, m), (n, 1)]),
        "block": (
            [ScalingType.BlockWise1x128, ScalingType.BlockWise128x128],
            [(k // 128, m), (cdiv(n, 128), cdiv(k, 512) * 4)],
        ),
    }
    recipes, transposed_shapes = forms[kind]
    biased = kind != "block" and d.pick("biased", (False, True), costly=True)
    given: Arguments = {"self": x, "mat2": w.t(), "bias": d.random("bias", (n,), torch.bfloat16) if biased else None}
    for side, recipe, shape in zip("ab", recipes, transposed_shapes):
        scales = d.random(side, shape, torch.float32) / 8
        scales = scales.view(shape[::-1]) if kind == "row" else scales.t()
        given |= {f"scale_{side}": [scales], f"recipe_{side}": [recipe.value], f"swizzle_{side}": []}
    return given | {"out_dtype": torch.bfloat16, "contraction_dim": [], "use_fast_accum": False}


@rule("eye", "linspace")
def _factory(d: Draw) -> Arguments:
    return {"n": d.size("n"), "m": d.size("m"), "steps": d.size("steps", d.elements)}


@rule("_assert_async")
def _assertion(d: Draw) -> Arguments:
    """It holds, since a failure on a GPU ends the process."""
    holds = torch.ones(d.pick("shape", ((), (1, 1))), dtype=d.dtype(), device=d.device)
    return {"self": holds, "assert_msg": d.pick("message", ("it fails", 'with "quotes", 100%'), costly=True)}
