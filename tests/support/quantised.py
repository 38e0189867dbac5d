"""Writes quantised checkpoints from each format's specification, with no code of ours.

A writer draws random codes and scales for a matrix [N, K]. It returns their tensors, by what follows the layer's name,
and the weights that they mean.
"""

import json
import re
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from support.moe_models import tiny_model

NF4 = [-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635]
NF4 += [-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725]
NF4 += [0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0]
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def words(nibbles, slots=range(8)):
    """Along the last axis. Nibble j of a word, from the lowest, holds element slots[j] of its eight."""
    nibbles = nibbles.numpy().astype(np.uint32)
    packed = sum(nibbles[..., slot::8] << np.uint32(4 * j) for j, slot in enumerate(slots))
    return torch.from_numpy(np.ascontiguousarray(packed).view(np.int32))


def scales_of(*shape, size, dtype):
    return ((torch.rand(shape) + 0.5) * size).to(dtype)


def fp8(n, k, block, name="weight_scale", dtype=torch.float32, shape=None, extras=()):
    rows, columns = block[0] or n, block[1] or k
    values = (torch.randn(n, k) * 40).to(torch.float8_e4m3fn)
    scales = scales_of(-(-n // rows), -(-k // columns), size=0.003, dtype=dtype)
    weight = values.double() * torch.kron(scales.double(), torch.ones(rows, columns))[:n, :k]
    tensors = {"weight": values, name: scales if shape is None else scales.reshape(shape)}
    return tensors | {extra: torch.rand(1) for extra in extras}, weight


def _int4(n, k, group, symmetric, seed, dtype):
    """Layers that are given the same seed share their activation order."""
    group = group or k
    count, index = -(-k // group), torch.arange(k) // group
    if seed is not None:
        index = index[torch.randperm(k, generator=torch.Generator().manual_seed(seed()))]
    codes, scales = torch.randint(16, (n, k)), scales_of(n, count, size=0.02, dtype=dtype)
    zeros = torch.full((n, count), 8) if symmetric else torch.randint(16, (n, count))
    return codes, scales, zeros, index.int(), (codes - zeros[:, index]) * scales.double()[:, index]


def gptq(n, k, group=32, symmetric=False, seed=None, stored_zeros=lambda zeros: words((zeros - 1) % 16)):
    codes, scales, zeros, index, weight = _int4(n, k, group, symmetric, seed, torch.float16)
    return {"qweight": words(codes).T, "scales": scales.T, "qzeros": stored_zeros(zeros.T), "g_idx": index}, weight


def awq(n, k):
    codes, scales, zeros, _, weight = _int4(n, k, 32, False, None, torch.float16)
    slots = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": words(codes.T, slots), "scales": scales.T, "qzeros": words(zeros.T, slots)}, weight


def pack_quantized(n, k, group=32, symmetric=True, seed=None):
    codes, scales, zeros, index, weight = _int4(n, k, group, symmetric, seed, torch.bfloat16)
    tensors = {"weight_packed": words(codes), "weight_scale": scales, "weight_shape": torch.tensor([n, k])}
    tensors |= {} if symmetric else {"weight_zero_point": words(zeros.T).T}
    return tensors | ({"weight_g_idx": index} if seed else {}), weight


def nf4(n, k, nested):
    codes, blocks = torch.randint(16, (n * k,)), -(-n * k // 64)
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": [n, k]}
    tensors = {
        "weight": (codes[0::2] * 16 + codes[1::2]).to(torch.uint8)[:, None],
        "weight.quant_map": torch.tensor(NF4),
    }
    if nested:
        table, factors = torch.linspace(-1, 1, 256) ** 3, scales_of(-(-blocks // 256), size=0.1, dtype=torch.float32)
        stored = torch.randint(256, (blocks,))
        scales = table[stored] * factors[torch.arange(blocks) // 256] + 0.25
        state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.25}
        tensors |= {"weight.absmax": stored.byte(), "weight.nested_absmax": factors, "weight.nested_quant_map": table}
    else:
        scales = tensors["weight.absmax"] = scales_of(blocks, size=0.25, dtype=torch.float32)
    tensors["weight.quant_state.bitsandbytes__nf4"] = torch.tensor(list(json.dumps(state).encode())).byte()
    return tensors, (torch.tensor(NF4).double()[codes] * scales[torch.arange(n * k) // 64]).view(n, k)


def mxfp4(n, k):
    codes, exponents = torch.randint(16, (n, k)), torch.randint(120, 124, (n, k // 32))
    weight = torch.tensor(E2M1).double()[codes] * (2.0 ** (exponents - 127)).repeat_interleave(32, 1)
    return {"weight_packed": (codes[:, 0::2] + codes[:, 1::2] * 16).byte(), "weight_scale": exponents.byte()}, weight


class Scheme(NamedTuple):
    write: Any
    settings: dict


def compressed(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"symmetric": True} | weights}}
    settings = {"quant_method": "compressed-tensors", "format": layout, "quantization_status": "compressed"}
    return settings | {"config_groups": groups, "ignore": ["lm_head"]}


def _same():
    return 1


def _fresh():
    return int(torch.randint(2**30, ()))


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False}
_BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
_float8 = partial(compressed, "float-quantized", num_bits=8, type="float")
_packed = partial(compressed, "pack-quantized", num_bits=4, type="int", strategy="group", group_size=32)
SCHEMES = {
    "fp8, blocks": Scheme(
        partial(fp8, block=(128, 128), name="weight_scale_inv", dtype=torch.bfloat16),
        _FP8 | {"weight_block_size": [128, 128]},
    ),
    "fp8, small blocks": Scheme(
        partial(fp8, block=(48, 96), name="weight_scale_inv"), _FP8 | {"weight_block_size": [48, 96]}
    ),
    "fp8, tensor": Scheme(
        partial(fp8, block=(0, 0), shape=(), extras=["input_scale"]), _FP8 | {"activation_scheme": "static"}
    ),
    "fbgemm": Scheme(partial(fp8, block=(1, 0)), {"quant_method": "fbgemm_fp8"}),
    "compressed fp8, blocks": Scheme(
        partial(fp8, block=(128, 128)), _float8(strategy="block", block_structure=[128, 128])
    ),
    "compressed fp8, channel": Scheme(partial(fp8, block=(1, 0), dtype=torch.bfloat16), _float8(strategy="channel")),
    "compressed fp8, tensor": Scheme(partial(fp8, block=(0, 0), shape=(1,)), _float8(strategy="tensor")),
    "gptq": Scheme(gptq, _GPTQ),
    "gptq, symmetric": Scheme(partial(gptq, symmetric=True), _GPTQ | {"sym": True}),
    "gptq, whole rows": Scheme(partial(gptq, group=0), _GPTQ | {"group_size": -1}),
    "gptq, short last group": Scheme(
        partial(gptq, group=128, seed=_same), _GPTQ | {"group_size": 128, "desc_act": True}
    ),
    "gptq, ordered": Scheme(partial(gptq, seed=_same), _GPTQ | {"desc_act": True}),
    "gptq v2, each in its own order": Scheme(
        partial(gptq, seed=_fresh, stored_zeros=words), _GPTQ | {"desc_act": True, "checkpoint_format": "gptq_v2"}
    ),
    "gptq, by GPTQModel": Scheme(
        partial(gptq, stored_zeros=lambda zeros: words(zeros) - 0x11111111),
        _GPTQ | {"meta": {"quantizer": ["gptqmodel:4.0.0"]}},
    ),
    "awq": Scheme(awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}),
    "compressed int4": Scheme(pack_quantized, _packed()),
    "compressed int4, zeros and order": Scheme(
        partial(pack_quantized, symmetric=False, seed=_same), _packed(symmetric=False, actorder="group")
    ),
    "nf4": Scheme(partial(nf4, nested=False), _BNB),
    "nf4, nested": Scheme(partial(nf4, nested=True), _BNB | {"bnb_4bit_use_double_quant": True}),
    "compressed mxfp4": Scheme(
        mxfp4, compressed("mxfp4-pack-quantized", num_bits=4, type="float", strategy="group", group_size=32)
    ),
}
PROJECTIONS = r"(_proj|\.w\d)\.weight$"


def small_model(model_type="llama", **changes):
    """Its MLP has a whole block of 128 and a part of one."""
    sizes = {"hidden_size": 64, "intermediate_size": 192, "head_dim": 32, "initializer_range": 0.1}
    sizes |= {"moe_intermediate_size": 64} if model_type == "qwen3_moe" else {}
    return tiny_model(model_type, **sizes | changes).cpu()


def tensors_in(folder):
    from safetensors.torch import load_file

    return {name: x.clone() for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}


def rewrite(folder, tensors=None, **config):
    from safetensors.torch import save_file

    if tensors is not None:
        save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))


def save_quantised(folder, scheme, model, which=PROJECTIONS):
    """A packed checkpoint, and a plain one of the weights that it means."""
    write, settings = SCHEMES[scheme]
    for name in ("packed", "plain"):
        model.save_pretrained(folder / name)
    plain = tensors_in(folder / "plain")
    packed = dict(plain)
    for name in [name for name in sorted(plain) if re.search(which, name)]:
        tensors, weight = write(*packed.pop(name).shape)
        packed |= {name.removesuffix("weight") + part: x for part, x in tensors.items()}
        plain[name] = weight.float()
    rewrite(folder / "packed", packed, quantization_config=settings)
    rewrite(folder / "plain", plain)
    return folder / "packed", folder / "plain"
