"""Products, norms, attention, indexing and the other operators of language models."""

from __future__ import annotations

import torch
from torch import Size

from fuzzing.draw import Draw
from fuzzing.rules import Arguments, rule, with_size
from tilewright.core.dtypes import compute_dtype


@rule("mm", "addmm", "bmm", "baddbmm", "mv", "addmv")
def _product(d: Draw) -> Arguments:
    family = d.pair.family
    batch = [d.size("batch", 5)] if "bmm" in family else []
    m, k, n = d.size("m"), d.size("k"), [] if "mv" in family else [d.size("n")]
    x, w, result = Size([*batch, m, k]), Size([*batch, k, *n]), Size([*batch, m, *n])
    addends = (result, result[-1:], Size([])) if m and k else (result,)  # PyTorch's addmv of nothing does not broadcast
    first = d.pick("addend", addends, costly=True) if "add" in family else x
    factors = {
        name: d.pick(name, (1, 0, 0.5), costly=True, usually=0.5) for name in ("alpha", "beta") if "add" in family
    }
    return {"self": first, "mat": x, "mat1": x, "batch1": x, "vec": w, "mat2": w, "batch2": w} | factors


@rule("_scaled_mm")
def _scaled_product(d: Draw) -> Arguments:
    m, n, k = d.size("m", least=1), 16 * d.size("n", 8, least=1), 16 * d.size("k", 16, least=1)
    x, w = (d.random(name, (rows, k), torch.float8_e4m3fn) for name, rows in (("x", m), ("w", n)))
    shapes = d.pick("scales", [((), ()), ((m, 1), (1, n))][: 1 + (d.device != "cpu")], costly=True)
    a, b = (d.random(name, shape, torch.float32) / 8 for name, shape in zip("ab", shapes))
    bias = d.random("bias", (n,), torch.bfloat16) if d.pick("biased", (False, True), costly=True) else None
    given = {"self": x, "mat2": w.t(), "scale_a": a, "scale_b": b, "bias": bias}
    return given | {"scale_result": None, "out_dtype": torch.bfloat16, "use_fast_accum": False}


@rule("_grouped_mm")
def _grouped_product(d: Draw) -> Arguments:
    groups = d.size("groups", 8, least=1)
    ragged, most = d.pick("ragged", (0, 1, 2), costly=True), 3 if d.device == "cpu" else 16
    m, n, k = (32 * groups if name == "mnk"[ragged] else 16 * d.size(name, most, least=1) for name in "mnk")
    # PyTorch's kernel asserts that each group starts on a 16-byte boundary.
    ends = d.indices("lengths", (groups,), 1, 3).cumsum(0).int() * 16
    x, w = Size([groups] * (ragged == 1) + [m, k]), Size([groups] * (ragged == 0) + [k, n])
    return {"self": x, "mat2": w, "offs": ends, "bias": None, "out_dtype": None}


@rule("native_layer_norm", "native_layer_norm_backward", "_fused_rms_norm", "_fused_rms_norm_backward")
def _norm(d: Draw) -> Arguments:
    shape = d.shape(least_rank=1, least=1)
    row = shape[-d.pick("normalized rank", (1, 2), costly=True, usually=0.7) :]
    x, affine = d.tensor("input", shape), d.pick("affine", (2, 1, 0), costly=True, usually=0.5)
    given = {"input": x, "normalized_shape": list(row), "eps": d.pick("eps", (1e-5, 0.1))}
    given |= {"weight": row if affine else None, "bias": row if affine == 2 else None}
    if "backward" not in d.pair.family:
        return given
    rms, dims = "rms" in d.pair.family, tuple(range(-len(row), 0))
    variance, mean = torch.var_mean(x.double().contiguous(), dims, correction=0, keepdim=True)
    saved = x.dtype if d.device == "cpu" else compute_dtype(x.dtype)
    given |= {"mean": mean.to(saved), "rstd": (variance + rms * mean * mean + 0.1).rsqrt().to(saved)}
    mask = [d.pick("wants input", (True, False), costly=True, usually=0.7), affine > 0, affine == 2]
    return given | {"grad_out": shape, "output_mask": mask[: 3 - rms]}


@rule("native_group_norm", "native_group_norm_backward")
def _group_norm(d: Draw) -> Arguments:
    batch, groups, each = (d.size(name, 5, least=1) for name in ("batch", "groups", "channels"))
    channels, pixels = groups * each, d.size("pixels", least=1)
    x, grad = (d.random(name, (batch, channels, pixels), d.dtype()) for name in ("input", "grad"))
    variance, mean = torch.var_mean(x.double().view(batch, groups, -1), -1, correction=0)
    affine = d.pick("affine", (True, False), costly=True)
    given = {name: d.random(name, (channels,), x.dtype) if affine else None for name in ("weight", "bias")}
    statistics = {"mean": mean.to(x.dtype), "rstd": (variance + 0.1).rsqrt().to(x.dtype), "eps": 0.1}
    sizes = {"N": batch, "C": channels, "HxW": pixels, "group": groups}
    return given | statistics | sizes | {"input": x, "grad_out": grad, "output_mask": [True, affine, affine]}


@rule("_softmax_backward_data", "_log_softmax_backward_data")
def _softmax_backward(d: Draw) -> Arguments:
    shape = d.shape()
    dim, forward = d.dim(shape), torch.log_softmax if "log" in d.pair.family else torch.softmax
    output = forward(d.random("output", shape, torch.float32), dim).to(d.dtype())
    return {"grad_output": shape, "output": output, "dim": dim, "input_dtype": d.dtype()}


@rule("nll_loss_forward", "nll_loss_backward")
def _nll_loss(d: Draw) -> Arguments:
    rows, classes, reduction = d.size("rows"), d.size("classes", least=1), d.pick("reduction", (0, 1, 2), costly=True)
    weight = d.random("weight", (classes,), d.dtype()).abs() if d.pick("weighted", (0, 1), costly=True) else None
    return {
        "self": Size([rows, classes]),
        "target": d.indices("target", (rows,), 0, classes, narrow=False),
        "weight": weight,
        "reduction": reduction,
        "ignore_index": d.pick("ignored", (-100, 0)),
        "grad_output": Size([] if reduction else [rows]),
        "total_weight": torch.full((), 3, dtype=d.dtype(), device=d.device),
    }


@rule("embedding", "embedding_dense_backward")
def _embedding(d: Draw) -> Arguments:
    rows, width, tokens = d.size("rows", least=1), d.size("width", least=1), [d.size("batch", 3), d.size("tokens")]
    given = {"weight": Size([rows, width]), "indices": d.indices("indices", tokens, 0, rows), "num_weights": rows}
    given |= {"grad_output": Size([*tokens, width]), "padding_idx": d.pick("padding", (-1, 0))}
    return given | {"scale_grad_by_freq": False, "sparse": False}


@rule("index_select", "index_add", "gather", "scatter", "scatter_add")
def _indexed(d: Draw) -> Arguments:
    shape = d.shape(least_rank=1, least=1)
    dim = d.dim(shape)
    picked = with_size(shape, dim, d.size("count", max(shape[dim], 5)))
    vector = d.pair.family.startswith("index")
    index = d.indices("index", [picked[dim]] if vector else picked, 0, shape[dim], narrow=vector)
    return {"self": shape, "dim": dim, "index": index, "src": picked, "source": picked}


@rule("index", "index_put", "_index_put_impl")
def _advanced(d: Draw) -> Arguments:
    shape = d.shape(least_rank=1, least=1)
    first = d.dim(shape) % len(shape)
    last = min(first + d.pick("indexed dimensions", (1, 2), costly=True), len(shape))
    count = d.size("count", max(shape[first], 5))
    indices = [d.indices(f"index {dim}", [count], -shape[dim], shape[dim]) for dim in range(first, last)]
    values = Size([*shape[:first], count, *shape[last:]])
    values = d.pick("written", (values, Size([])), costly=True, usually=0.7) if "put" in d.pair.family else values
    return {"self": shape, "indices": [None] * first + indices, "values": values, "unsafe": False}


@rule("cat", "stack")
def _joined(d: Draw) -> Arguments:
    shape = d.shape(least_rank=1)
    dim, count = d.dim(shape), d.pick("pieces", (2, 1, 3, 10), costly=True)
    other = shape if d.pair.family == "stack" else with_size(shape, dim, d.size("other piece", max(shape[dim], 5)))
    return {"tensors": [d.tensor(f"piece {i}", (shape, other)[i % 2], like=f"piece {i % 2}") for i in range(count)]} | {
        "dim": dim
    }


@rule("glu", "glu_backward")
def _gated(d: Draw) -> Arguments:
    shape = d.shape(least_rank=1)
    dim = d.dim(shape)
    return {"self": with_size(shape, dim, 2 * shape[dim]), "grad_output": shape, "dim": dim}


@rule("log_sigmoid_backward")
def _log_sigmoid_backward(d: Draw) -> Arguments:
    x = d.tensor("self", d.shape())
    return {"self": x, "grad_output": x.shape, "buffer": torch.ops.aten.log_sigmoid_forward(x)[1]}


@rule("mse_loss_backward")
def _mse_loss_backward(d: Draw) -> Arguments:
    shape, reduction = d.shape(), d.pick("reduction", (0, 1, 2), costly=True)
    return {"self": shape, "target": shape, "reduction": reduction, "grad_output": Size([]) if reduction else shape}


@rule("arange")
def _arange(d: Draw) -> Arguments:
    return {"end": d.number("last") + d.size("length"), "step": abs(d.number("increment"))}


_ATTENTION = [
    f"_scaled_dot_product_{kernel}"
    for kernel in ("cudnn_attention", "flash_attention", "efficient_attention", "flash_attention_for_cpu")
]


@rule(*_ATTENTION, *(f"{name}_backward" for name in _ATTENTION))
def _attention(d: Draw) -> Arguments:
    """Only what `F.scaled_dot_product_attention` would hand to that kernel, which checks little."""
    family, dtype = d.pair.family, d.pick("dtype of attention", (torch.bfloat16, torch.float16), costly=True)
    longest, depth = 32 if d.device == "cpu" else 512, d.pick("depth", (64, 32, 128), costly=True)
    queries = d.size("queries", longest, least=1 + ("cudnn" in family))
    batch, keys = d.pick("batch", (1, 2)), queries + d.size("earlier keys", longest)
    key_heads = 2 if "efficient" in family else d.pick("key heads", (2, 1), costly=True)
    by_token = d.pick("by token", (True, False))

    def heads(name: str, count: int, length: int) -> torch.Tensor:
        spread = d.magnitude("v" if name == "v" else "scores")
        x = d.random(name, (batch, length, count, depth), dtype, spread).transpose(1, 2)
        return x if by_token else x.contiguous()

    hidden = d.pick("hidden", (None, "causal") if "flash" in family else (None, "causal", "mask"), costly=True)
    padded = batch, 2, queries, keys + -keys % 16
    mask = d.hiding("mask", d.random("mask", padded, dtype))[..., :keys] if hidden == "mask" else None
    given: Arguments = {
        "query": heads("q", 2, queries),
        "key": heads("k", key_heads, keys),
        "value": heads("v", key_heads, keys),
    }
    given |= {
        "attn_bias": mask,
        "attn_mask": mask,
        "is_causal": hidden == "causal",
        "scale": d.pick("scale", (None, 0.1)),
    }
    given |= {"dropout_p": 0.0, "compute_log_sumexp": True, "return_debug_mask": False}
    if not family.endswith("_backward"):
        return given
    forward = getattr(torch.ops.aten, family.removesuffix("_backward")).default
    saved = forward(**{argument.name: given[argument.name] for argument in forward._schema.arguments})
    lengths = ("cum_seq_q", "cum_seq_k", "max_q", "max_k") * (len(saved) > 4)
    given |= zip(("out", "logsumexp", *lengths, "philox_seed", "philox_offset"), saved)
    given |= dict.fromkeys(("grad_out", "grad_out_"), heads("grad", 2, queries))
    return given | {"grad_input_mask": [True, True, True, False]}
