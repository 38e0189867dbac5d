"""Tiny models with packed linear layers, each beside a reference that shares no code with Tilewright."""

import copy

import pytest
import torch
import transformers
from torch import nn

import tilewright as tw
from support import DEVICE
from support.families import stock_model
from tilewright.aot.resizing import Axis
from tilewright.core import Policy
from tilewright.models import prefetch_tasks, rehearsal
from tilewright.models.checkpoints.layers import PackedLinear
from tilewright.models.patch.prefetch import blueprint_of
from tilewright.operators.packed_weight import PackedWeight
from tilewright.targets import SM90

SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
GROUP = 32


def inner_linears(model):
    return [(name, x) for name, x in model.named_modules() if type(x) is nn.Linear and "layers" in name]


def int4_twins(family="llama", dtype=torch.float32, **changes):
    """An unpatched model in int4, and a stock one with the weights that those stand for."""
    stock = stock_model(family, **SIZES | changes).to(dtype)
    model = copy.deepcopy(stock)
    for name, layer in inner_linears(stock):
        rows, columns = layer.weight.shape
        levels = torch.randint(16, (rows, columns), device=DEVICE)
        scales = (torch.rand(rows, columns // GROUP, device=DEVICE) / 64 + 1 / 128).half()
        words = (levels.view(rows, -1, 8) << torch.arange(0, 32, 4, device=DEVICE)).sum(-1).int()
        layer.weight.requires_grad_(False).copy_((levels - 8) * scales.float().repeat_interleave(GROUP, 1))
        model.set_submodule(name, PackedLinear(PackedWeight(words, scales), model.get_submodule(name).bias, dtype))
    return model, stock


def bnb_model(family="qwen3", dtype=torch.float32, **options):
    """Options are those of bitsandbytes' `Linear4bit`."""
    bnb = pytest.importorskip("bitsandbytes")
    torch.manual_seed(0)
    model = stock_model(family, **SIZES).to(dtype)
    options = {"compute_dtype": dtype, "quant_type": "nf4"} | options
    with torch.compiler.set_stance("force_eager"):  # its quantiser for the CPU would take a minute to compile
        for name, layer in inner_linears(model):
            packed = bnb.nn.Linear4bit(layer.in_features, layer.out_features, layer.bias is not None, **options)
            packed.weight.data, packed.bias = layer.weight.data, layer.bias
            packed.support_avx512bf16_for_cpu = False  # or it would repack its weight when it is evaluated
            model.set_submodule(name, packed.to(DEVICE))
    model.is_loaded_in_4bit = True  # PEFT then uses its layers for bitsandbytes
    return model


def assert_batches_as_stock(model, stock):
    fields = transformers.ContinuousBatchingConfig.__dataclass_fields__
    sizes = {"page_size" if "page_size" in fields else "block_size": 4, "num_blocks": 32, "max_batch_tokens": 8}

    def logprobs(each):
        config = transformers.GenerationConfig(max_new_tokens=2, eos_token_id=-1, do_sample=False)
        batching = transformers.ContinuousBatchingConfig(**sizes, return_logprobs=True)
        return torch.tensor([x.logprobs for x in each.generate_batch([[5, 9, 33], [8]], config, batching).values()])

    torch.testing.assert_close(logprobs(model), logprobs(stock), rtol=1e-3, atol=1e-3)
    report = tw.report()
    assert "tilewright::paged_attention" in report.ran and any("pack" in name for name in report.ran)
    assert not [reason for calls in report.modules.values() for reason in calls.reasons if "loss" not in reason]


def assert_rehearsed(model, training):
    """A worker's model, which is built from a blueprint, makes the packed calls that `warm`'s copy makes."""
    tw.patch(model)
    run = rehearsal.Run(Axis(1, []), Axis(11, []), padded=False, training=training)
    twins = rehearsal.meta_twin(model), prefetch_tasks._model(blueprint_of(model, fuse_loss=True))
    traces = [rehearsal.trace(twin, run, SM90, Policy()) for twin in twins]
    warmed, prefetched = [{call for call in calls if "pack" in call.op} for calls in traces]
    assert warmed and warmed == prefetched
