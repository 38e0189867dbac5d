"""Peak memory while `tilewright.load` reads a packed checkpoint or packs a plain one, against the packed size."""

from __future__ import annotations

import gc
import json
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tilewright.bench.models.subjects import QWEN3_8B, Subject
from tilewright.bench.runner import MIB, Bench, FailedRow, Row, WrongResult
from tilewright.models.checkpoints.loading import load
from tilewright.models.checkpoints.schemes import FORMATS

# The vocabulary shrinks with the depth, or the plain embeddings would hide the cost of packing.
_SUBJECT = Subject("Qwen3-8B, 3 layers", "qwen3", QWEN3_8B.sizes | {"num_hidden_layers": 3, "vocab_size": 8192})


class Loaded(NamedTuple):
    microseconds: float
    peak_bytes: int
    held_bytes: int


def measure(bench: Bench) -> Iterator[Row | FailedRow]:
    """The baseline is `from_pretrained` on the bf16 checkpoint."""
    from transformers import AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as root:
        plain, packed = Path(root, "plain"), Path(root, "packed")
        _SUBJECT.build(bench.device, bench.tiny).save_pretrained(plain)
        stock = cache(lambda: _loaded(bench, partial(AutoModelForCausalLM.from_pretrained, plain))[0])
        for format in FORMATS:
            shutil.rmtree(packed, ignore_errors=True)
            yield bench.attempt(f"{_SUBJECT.name}, quantize={format}", _row, stock, plain, format, packed)
            yield bench.attempt(f"{_SUBJECT.name}, stored in {format}", _row, stock, packed)
            for method in ("gptq", "awq") if format == "int4" else ():
                yield bench.attempt(f"{_SUBJECT.name}, stored by {method}", _int4_row, stock, packed, method)


def _row(
    bench: Bench,
    name: str,
    stock: Callable[[], Loaded],
    folder: Path,
    quantize: str | None = None,
    save_to: Path | None = None,
) -> Row:
    baseline = stock()
    ours, model = _loaded(bench, partial(load, folder, quantize=quantize))
    if ours.held_bytes >= baseline.held_bytes:
        raise WrongResult(f"{name}: the weights were not left packed")
    if save_to:
        model.save_pretrained(save_to)
    row = Row(bench.group, name, baseline.microseconds, ours.microseconds)
    row.stock_peak_bytes, row.ours_peak_bytes = baseline.peak_bytes, ours.peak_bytes
    row.figures["packed size and peak, MiB"] = ours.held_bytes / MIB, ours.peak_bytes / MIB
    return row


def _loaded(bench: Bench, from_folder: Callable[..., Any]) -> tuple[Loaded, Any]:
    """Only a GPU's memory is counted."""
    gc.collect()
    if is_gpu := bench.device != "cpu":
        torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated() if is_gpu else 0, time.perf_counter()
    model = from_folder(device_map=bench.device)
    if is_gpu:
        torch.cuda.synchronize()
    peak = torch.cuda.max_memory_allocated() - before if is_gpu else 0
    return Loaded((time.perf_counter() - start) * 1e6, peak, sum([x.nbytes for x in model.parameters()])), model


def _int4_row(bench: Bench, name: str, stock: Callable[[], Loaded], source: Path, method: str) -> Row:
    """Random words mean weights in any layout, so compressed-tensors' are reused. GPTQ gets an activation order."""
    from safetensors.torch import load_file, save_file

    config, tensors = json.loads((source / "config.json").read_text()), load_file(source / "model.safetensors")
    size = config["quantization_config"]["config_groups"]["group_0"]["weights"]["group_size"]
    config["quantization_config"] = {"quant_method": method, "bits": 4, "group_size": size, "desc_act": True}
    for layer in [key.removesuffix("weight_packed") for key in tensors if key.endswith("weight_packed")]:
        words, scales, shape = [tensors.pop(f"{layer}weight_{part}") for part in ("packed", "scale", "shape")]
        n, k = shape.tolist()
        tensors[layer + "qweight"] = words.view((k // 8, n) if method == "gptq" else (k, n // 8))
        tensors[layer + "scales"] = scales.view(-1, n).half()
        tensors[layer + "qzeros"] = torch.randint(2**31 - 1, (k // size, n // 8), dtype=torch.int32)
        if method == "gptq":
            tensors[layer + "g_idx"] = torch.randperm(k, dtype=torch.int32) // size
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
        return _row(bench, name, stock, Path(folder))
