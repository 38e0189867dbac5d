"""Valid arguments for our own functions, each beside its plain formula. Every sum is scaled to come out near 1."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from support.experts import plain_experts, plain_grouped

import tilewright as tw
from fuzzing.draw import Draw
from fuzzing.shapes import Arguments
from tilewright.verification import eager_layers, formulas

_WITHOUT_KINK = {"relu": "silu", "reglu": "swiglu", "clamped_swiglu": "swiglu"}


class Function(NamedTuple):
    ours: Callable[..., Any]
    plain: Callable[..., Any]
    arguments: Callable[[Draw], Arguments]
    multiplies_matrices: bool = False


def _maybe(d: Draw, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor | None:
    return d.view(name, shape, dtype) if d.pick(f"{name}.given", (True, False), costly=True) else None


def _wide(d: Draw, name: str) -> torch.dtype:
    """For what may stay in float32 in a 16-bit model."""
    wide = torch.promote_types(d.dtype(), torch.float32)
    return d.pick(f"{name}.dtype", (d.dtype(), wide), costly=True, usually=0.5)


def _side(d: Draw, name: str, unit: int = 0) -> int:
    """Mostly a multiple of 16, as the TMA needs."""
    size = d.size(name)
    return size + -size % (unit or d.pick("unit", (16, 1), costly=True, usually=0.4))


def _weights(d: Draw, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    """[..., out, in]."""
    return d.view(name, shape, dtype, spread=max(shape[-1], 1) ** -0.5)


def _activation(d: Draw, *others: None) -> tuple[Arguments, int]:
    """And how many columns make one of the result's."""
    name = d.pick("activation", (*others, "swiglu", *formulas.GATED, *formulas.UNGATED), costly=True, usually=0.3)
    gated = name in formulas.GATED
    return {"activation": name, "interleaved": gated and d.pick("interleaved", (False, True), costly=True)}, 1 + gated


def _matmul(d: Draw) -> Arguments:
    (given, parts), rank = _activation(d, None), d.pick("ranks", ((2, 2), (3, 2), (3, 3), (1, 2)), costly=True)
    batch, m, k, n = d.size("batch", 3), d.size("m"), _side(d, "k"), _side(d, "n")
    x, w = d.view("x", (batch, m, k)[-rank[0] :]), _weights(d, "w", *(batch, parts * n, k)[-rank[1] :])
    given |= {"x": x, "w": w.mT, "bias": _maybe(d, "bias", parts * n, dtype=_wide(d, "bias"))}
    given |= {"out_dtype": _wide(d, "result")}
    if d.pick("scaled", (False, True), costly=True):
        given["scale"] = d.pick("scale", (0.5, -1.5, 0.1, 0.0))
    if d.pick("out.given", (False, True), costly=True, usually=0.6):
        out = d.view("out", (*x.shape[:-1], n), given["out_dtype"], shared=False)
        given["out"] = None if 0 in out.stride() else out
    return given


def _fp8_matmul(d: Draw) -> Arguments:
    (given, parts), fp8 = _activation(d, None), torch.float8_e4m3fn
    m, k, n = d.size("m"), _side(d, "k"), parts * _side(d, "n")
    given |= {"x": d.view("x", (m, k), fp8), "w": _weights(d, "w", n, k, dtype=fp8).mT, "out_dtype": torch.bfloat16}
    for name, shape in (("x_scale", (m, 1)), ("w_scale", (n,))):
        given[name] = d.view(name, d.pick(f"{name}.shape", (shape, ()), costly=True), torch.float32)
    return given


def _plain_matmul(x: Any, w: Any, out_dtype: torch.dtype, bias: Any = None, scale: Any = 1, **rest: Any) -> Any:
    if "x_scale" in rest:
        x, w, scale = x.to(out_dtype), w.to(out_dtype), rest["x_scale"] * rest["w_scale"]
    product = x @ w * scale + (0 if bias is None else bias)
    return formulas.activate(product, rest["activation"], rest["interleaved"]).to(out_dtype)


def _ids(d: Draw, experts: int) -> torch.Tensor:
    """Some slots are empty."""
    return d.indices("ids", (d.size("tokens"), d.pick("slots", (2, 1, 3), costly=True)), -1, experts + 1)


def _ends(d: Draw, groups: int, rows: int) -> torch.Tensor:
    return d.indices("ends", (groups,), 0, rows + 1).sort().values


def _grouped(d: Draw) -> Arguments:
    groups, k, n = d.size("groups", 8, least=1), _side(d, "k"), _side(d, "n")
    form = d.pick("form", ("ids", "ends", "ragged depth"), costly=True, usually=0.3)
    if form == "ragged depth":
        return {"x": d.view("x", (d.size("m"), k)), "w": _weights(d, "w", n, k).mT, "ends": _ends(d, groups, k)}
    given, parts = _activation(d, None)
    if form == "ids":
        given |= {name: d.pick(name, (True, False), costly=True) for name in ("gather", "scatter")}
        given["ids"] = ids = _ids(d, groups)
        slots, rows = tuple(ids.shape), len(ids) if given["gather"] else ids.numel()
    else:
        slots = (rows := d.size("rows"),)
        given["ends"] = _ends(d, groups, rows)
    given |= {"x": d.view("x", (rows, k)), "w": _weights(d, "w", groups, parts * n, k).mT}
    return given | {"bias": _maybe(d, "bias", groups, parts * n), "row_scale": _maybe(d, "row_scale", *slots)}


def _our_grouped(x: Any, w: Any, ids: Any = None, ends: Any = None, **rest: Any) -> torch.Tensor:
    return tw.matmul(x, w, groups=ends if ids is None else tw.moe.sort(ids, len(w)), **rest)


def _experts(d: Draw, unit: int = 0) -> Arguments:
    (given, parts), experts = _activation(d), d.size("experts", 8, least=1)
    ids, hidden, inner = _ids(d, experts), _side(d, "hidden", unit), _side(d, "inner", unit)
    given |= {"x": d.view("x", (len(ids), hidden)), "ids": ids}
    given["weights"] = d.view("weights", ids.shape, _wide(d, "weights"))
    given["transposed"] = not unit and d.pick("transposed", (False, True), costly=True)
    for name, rows, columns in (("gate_up", parts * inner, hidden), ("down", hidden, inner)):
        w = _weights(d, name, experts, rows, columns)
        given |= {name: w.mT if given["transposed"] else w, f"{name}_bias": _maybe(d, f"{name}_bias", experts, rows)}
    return given


def _packed_experts(d: Draw) -> Arguments:
    d.dtypes = [dtype for dtype in d.dtypes if dtype is not torch.float64]
    given, packing = _experts(d, unit=32), getattr(tw.moe, d.pick("packing", ("MXFP4", "BlockFP8"), costly=True))
    return given | {name: packing.quantize(given[name]) for name in ("gate_up", "down")}


def _plain_packed_experts(x: Any, gate_up: Any, down: Any, **rest: Any) -> torch.Tensor:
    return plain_experts(x, gate_up.dequantize(x.dtype), down.dequantize(x.dtype), **rest)


def _route(d: Draw) -> Arguments:
    experts = d.size("experts", least=1)
    given = {"logits": d.view("logits", (d.size("tokens"), experts)), "k": min(d.size("k", 8), experts)}
    given["scores"] = d.pick("scores", ("softmax", "sigmoid"), costly=True)
    return given | {"renormalize": d.pick("renormalize", (True, False), costly=True)}


def _rms_norm(d: Draw) -> Arguments:
    shape = d.shape(least_rank=1)
    given = {"x": d.view("x", shape), "weight": d.view("weight", shape[-1:], _wide(d, "weight"))}
    numbers = {"eps": d.pick("eps", (0.01, 0.5)), "offset": d.pick("offset", (0.0, 1.0))}
    cast = d.pick("cast", ("before_weight", "after_weight"), costly=True)
    return given | numbers | {"residual": _maybe(d, "residual", *shape), "cast": cast}


def _heads(d: Draw, name: str, batch: int, heads: int, length: int, depth: int, spread: float = 1) -> torch.Tensor:
    if d.pick("by token", (True, False), costly=True):
        return d.view(name, (batch, length, heads, depth), spread=spread).transpose(1, 2)
    return d.view(name, (batch, heads, length, depth), spread=spread)


def _rope(d: Draw) -> Arguments:
    batch, length, half = d.size("batch", 3), d.size("positions"), d.size("half", 64, least=1)
    given = {name: _heads(d, name, batch, d.size(f"{name}'s heads", 8), length, 2 * half) for name in "qk"}
    angles = d.pick("angles' batch", (batch, 1)), length, half * d.pick("halves", (2, 1), costly=True)
    return given | {name: d.view(name, angles, _wide(d, "angles")) for name in ("cos", "sin")}


def _swiglu(d: Draw) -> Arguments:
    return {"gate": d.view("gate", d.shape(), spread=3), "up": d.view("up", d.shape(), _wide(d, "up"))}


def _geglu(d: Draw) -> Arguments:
    return _swiglu(d) | {"approximate": d.pick("approximate", ("none", "tanh"), costly=True)}


def _attention(d: Draw, decodes: bool = False) -> Arguments:
    d.dtypes = [dtype for dtype in d.dtypes if dtype is not torch.float64]
    batch, key_heads = d.pick("batch", (1, 2)), d.pick("key heads", (2, 1))
    heads, queries = key_heads * d.pick("sharing heads", (2, 1, 3), costly=True), 1 if decodes else d.size("queries")
    mask_dtype = d.pick("mask.dtype", (None, torch.bool, d.dtype()), costly=True, usually=0.3)
    keys = d.size("keys", 8192 if decodes and d.device != "cpu" else None, costly=bool(mask_dtype))
    depth, value_depth = d.pick("depths", ((64, 64), (128, 128), (32, 32), (40, 24), (192, 128)), costly=True)
    given: Arguments = {
        "q": _heads(d, "q", batch, heads, queries, depth, spread=0.5),
        "k": _heads(d, "k", batch, key_heads, keys, depth, spread=0.5),
        "v": _heads(d, "v", batch, key_heads, keys, value_depth),
    }
    if mask_dtype:
        given["mask"] = d.view("mask", (batch, d.pick("mask's heads", (1, heads)), queries, keys), mask_dtype)
    if d.pick("causal", (True, False)):
        given |= {"causal": True, "window": d.pick("window", (None, 1, 5, 100))}
    return given | {"sinks": _maybe(d, "sinks", heads), "scale": d.pick("scale", (None, 0.1, 0.25))}


def _cross_entropy(d: Draw) -> Arguments:
    tokens, classes, width = d.size("tokens"), d.size("classes", least=1), _side(d, "width")
    given: Arguments = {"x": d.view("x", (tokens, width)), "weight": _weights(d, "weight", classes, width)}
    given |= {"bias": _maybe(d, "bias", classes), "target": d.indices("target", (tokens,), 0, classes, narrow=False)}
    given |= {"ignore_index": d.pick("ignored", (-100, 0)), "reduction": d.pick("reduction", ("mean", "sum", "none"))}
    for name, values in (("softcap", (2.0, 30.0)), ("label_smoothing", (0.1, 0.5))):
        if d.pick(f"{name}.given", (False, True), costly=True):
            given[name] = d.pick(name, values)
    return given


FUNCTIONS = {
    "tw.matmul": Function(tw.matmul, _plain_matmul, _matmul, True),
    "tw.fp8_matmul": Function(tw.matmul, _plain_matmul, _fp8_matmul, True),
    "tw.grouped_matmul": Function(_our_grouped, plain_grouped, _grouped, True),
    "tw.experts": Function(tw.moe.experts, plain_experts, _experts, True),
    "tw.packed_experts": Function(tw.moe.experts, _plain_packed_experts, _packed_experts, True),
    "tw.attention": Function(tw.nn.attention, formulas.attention, _attention),
    "tw.decode": Function(tw.nn.attention, formulas.attention, lambda d: _attention(d, decodes=True)),
    "tw.route": Function(tw.moe.route, formulas.route, _route),
    "tw.rms_norm": Function(tw.nn.rms_norm, eager_layers.rms_norm, _rms_norm),
    "tw.rope": Function(tw.nn.rope, eager_layers.rope, _rope),
    "tw.swiglu": Function(tw.nn.swiglu, eager_layers.swiglu, _swiglu),
    "tw.geglu": Function(tw.nn.geglu, eager_layers.geglu, _geglu),
    "tw.linear_cross_entropy": Function(tw.nn.linear_cross_entropy, eager_layers.linear_cross_entropy, _cross_entropy),
}
WITHOUT_GRADIENTS = ("tw.fp8_matmul", "tw.decode")


def for_training(arguments: Arguments) -> Arguments:
    """With no `out`, and no kink: rounding decides which side of one an element is on, and so its whole gradient."""
    if smooth := _WITHOUT_KINK.get(arguments.get("activation", "")):
        arguments = arguments | {"activation": smooth}
    return {name: x for name, x in arguments.items() if name != "out"}
