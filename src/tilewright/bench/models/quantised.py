"""Qwen3-8B with packed weights: `generate` against our own bf16, and a QLoRA step against bitsandbytes with PEFT."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from random import Random
from typing import Any

import torch
from torch import Tensor, nn

from tilewright.bench.models.checks import on_our_kernels, require_replay
from tilewright.bench.models.fine_tuning import Recipe, timed_steps
from tilewright.bench.models.generation import BATCH, step_inputs, step_us
from tilewright.bench.models.jobs import JOBS, Request, on_device
from tilewright.bench.models.subjects import QWEN3_8B, Subject, forced_logits, with_lora
from tilewright.bench.runner import GIB, Bench, FailedRow, Row, WrongResult
from tilewright.models.checkpoints.codecs.base import Pieces
from tilewright.models.checkpoints.layers import PackedLinear
from tilewright.operators.packed_weight import PackedWeight
from tilewright.runtime.report import report

FORMATS = {"FP8": "fp8", "int4": "int4", "NF4": "nf4", "MXFP4": "mxfp4"}
_PIECE = 2**26  # weights that are packed at once
_TOLERANCE = 0.15  # of the logits' norm. Rounding gives a few percent over 36 layers, and a wrong weight about 100
# The usual tiny sizes are less than one group of scales.
_TINY = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 64, "num_hidden_layers": 1, "head_dim": 128}
_TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1}


def measure(bench: Bench) -> Iterator[Row | FailedRow]:
    yield from _generation(bench)
    for way, is_prepared in (("in bfloat16", False), ("prepared, under autocast", True)):
        if bench.wants(name := f"{QWEN3_8B.name}, QLoRA {way}") and find_spec("bitsandbytes"):
            recipe = _Qlora(QWEN3_8B, "padded", adapts=True, master_weights=is_prepared)
            yield bench.attempt(name, partial(timed_steps, recipe=recipe))


def _build(bench: Bench, subject: Subject) -> Any:
    return (subject._replace(sizes=_TINY) if bench.tiny else subject).build(bench.device, seed=bench.seed)


def _layer_names(model: Any) -> list[str]:
    """As quantisers do, it leaves the head."""
    head = model.get_output_embeddings()
    return [name for name, module in model.named_modules() if type(module) is nn.Linear and module is not head]


def _generation(bench: Bench) -> Iterator[Row | FailedRow]:
    batches = {"batch 1": 1, f"sampled batch of {BATCH}": bench.size(BATCH, 2)}
    decoding = None
    for label, form in FORMATS.items():
        for kind, batch in batches.items():
            if bench.wants(name := f"{QWEN3_8B.name}, {label}, {kind}"):
                decoding = decoding or _Decoding(_build(bench, QWEN3_8B).eval())
                yield bench.attempt(name, decoding.row, form, batch)


class _Decoding:
    """One bf16 model serves every row. It is packed once for each format, and timed once for each batch size."""

    def __init__(self, model: Any) -> None:
        self._model, self._plain_us = model, dict[int, float]()
        self._plain = {name: model.get_submodule(name) for name in _layer_names(model)}
        self._form, self._packed = "", dict[str, nn.Module]()

    def row(self, bench: Bench, name: str, form: str, batch: int) -> Row:
        if form != self._form:
            self._packed = {}  # before the next ones take memory
            self._packed, self._form = {key: _pack(layer, form) for key, layer in self._plain.items()}, form
        model, inputs = self._model, step_inputs(bench, self._model, batch)
        logits = partial(forced_logits, model, **inputs, steps=bench.size(4, 2))
        with self._running(bench, self._plain):
            expected = logits()
            plain_us = self._plain_us[batch] = self._plain_us.get(batch) or step_us(bench, model, **inputs)
        with self._running(bench, self._packed):
            _check(name, logits(), expected)
            packed_us = step_us(bench, model, **inputs)
        sizes = _gib(self._plain), _gib(self._packed)
        return Row(bench.group, name, plain_us, packed_us, figures={"GiB of linear layers": sizes})

    @contextmanager
    def _running(self, bench: Bench, layers: dict[str, nn.Module]) -> Iterator[None]:
        for name, layer in layers.items():
            self._model.set_submodule(name, layer)
        with on_our_kernels(bench, self._model, "patch and enable"):
            report(reset=True)
            yield
            if "generate" not in report().modules:
                raise RuntimeError("generate was not patched")
            require_replay()


def packed_weight(weight: Tensor, form: str) -> PackedWeight:
    """As `tilewright.load(quantize=form)` packs it."""
    from tilewright.models.checkpoints.schemes import packing

    _, packer = packing(form, weight.dtype, [weight.shape[-1]], as_gpt_oss=False)
    return packer.pack(weight, Pieces(weight.device, _PIECE))


@torch.no_grad()
def _pack(layer: Any, form: str) -> nn.Module:
    """The plain layer gets the rounded weights, so that it is the packed one's reference."""
    packed = packed_weight(weight := layer.weight, form)
    weight.copy_(packed.dequantize(weight.dtype))
    return PackedLinear(packed, layer.bias, weight.dtype).eval()


def _check(name: str, logits: Tensor, expected: Tensor) -> None:
    if not (error := ((logits - expected).norm() / expected.norm()).item()) <= _TOLERANCE:
        raise WrongResult(f"{name} differs by {error:.1%} from bf16 with the same weights")
    if not any(["packed" in op for op in report().ran]):
        raise RuntimeError(f"{name} ran no packed product")


def _gib(layers: dict[str, nn.Module]) -> float:
    return sum([x.nbytes for layer in layers.values() for x in layer.parameters()]) / GIB


class _Qlora(Recipe):
    """NF4 with double quantisation. With `master_weights`, PEFT prepares it, which widens all other weights."""

    def prepare(self, bench: Bench, **lora: Any) -> tuple[Any, list[Request]]:
        import peft

        model = _in_nf4(_build(bench, self.subject))
        if self.master_weights:
            peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
        model.gradient_checkpointing_enable()
        requests = JOBS[self.job].requests(Random(bench.seed), model.config.vocab_size, bench.tiny)
        model = with_lora(model, **lora)
        if self.master_weights:  # as Trainer does for `bf16=True`
            model.forward = torch.autocast(bench.device, torch.bfloat16)(model.forward)
        return model.train(), [on_device(request, bench.device) for request in requests]


def _in_nf4(model: Any) -> Any:
    """As `from_pretrained` leaves it."""
    bnb = import_module("bitsandbytes.nn")
    for name in _layer_names(model):
        weight = model.get_submodule(name).weight.data
        layer = bnb.Linear4bit(*weight.shape[::-1], bias=False, compute_dtype=weight.dtype, device="meta")
        layer.weight = bnb.Params4bit(weight, quant_type="nf4", module=layer).to(weight.device)
        model.set_submodule(name, layer)
    model.is_loaded_in_4bit = True
    return model
