"""The first `generate` of a fresh process, with `patch` and `enable`."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from tilewright.bench.model_subjects import LLAMA, model_and_prompt
from tilewright.bench.model_trials import Bench, Reference, Trials
from tilewright.bench.runner import Row


def trials(bench: Bench) -> Trials:
    with tempfile.TemporaryDirectory() as caches:
        stock = cache(partial(_run, bench, caches, None))
        for state in ("empty", "warm"):
            yield (name := f"{LLAMA.name}, {state} caches"), partial(_row, bench, name, caches, stock)


def _row(bench: Bench, name: str, caches: str, stock: Callable[[], tuple[float, Tensor]]) -> Row:
    # Stock runs second, when PyTorch's files are in memory.
    (ours_us, actual), (stock_us, expected) = _run(bench, caches, bench.mode), stock()
    model, prompt = model_and_prompt(bench.device, bench.tiny)
    with torch.no_grad():
        exact = model.float()(prompt).logits[0, -1, : len(expected)].cpu()
    Reference(expected, exact).check(name, actual)
    return Row(bench.group, name, stock_us, ours_us, figures={"seconds": (stock_us / 1e6, ours_us / 1e6)})


def _run(bench: Bench, caches: str, mode: str | None) -> tuple[float, Tensor]:
    environment = {name: value for name, value in os.environ.items() if name != "TILEWRIGHT_BUNDLE"}
    environment |= {"TILEWRIGHT_CACHE_DIR": f"{caches}/tilewright", "TRITON_CACHE_DIR": f"{caches}/triton"}
    command = [sys.executable, "-m", "tilewright.bench.first_generate", json.dumps([bench.device, bench.tiny, mode])]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if process.returncode:
        raise RuntimeError(f"the process ended with {process.returncode}: {process.stderr[-2000:]}")
    result = json.loads(process.stdout.splitlines()[-1])
    return result["us"], torch.tensor(result["logits"])
