"""Patched models of today's architectures, against stock with cuDNN's attention off. Every call has a new shape."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter

from tilewright.bench.models.changing_shapes import encoding
from tilewright.bench.models.fine_tuning import Recipe, timed_steps
from tilewright.bench.models.subjects import BERT, MODERN_BERT, QWEN3_5, QWEN3_8B
from tilewright.bench.runner import Bench, FailedRow, Row, driver_bytes
from tilewright.models.patch import patch


def measure(bench: Bench) -> Iterator[Row | FailedRow]:
    rows: dict[str, Callable[[Bench, str], Row]] = {
        f"{QWEN3_8B.name}, tw.patch itself": _patching,
        **{
            f"{subject.name}, batch 32": partial(encoding, subject=subject, batch=32, way="patch and enable")
            for subject in (BERT, MODERN_BERT)
        },
        f"{QWEN3_5.name}, fine-tuning": partial(timed_steps, recipe=Recipe(QWEN3_5, "padded")),
    }
    for name in filter(bench.wants, rows):
        yield bench.attempt(name, rows[name])


def _patching(bench: Bench, name: str) -> Row:
    """Its baseline is the time to build the model."""
    start = perf_counter()
    model = QWEN3_8B.build(bench.device, bench.tiny)
    built, before = perf_counter(), driver_bytes(bench.device)
    patch(model)
    seconds = perf_counter() - built
    figures = {"extra GPU memory, MB": (0.0, (driver_bytes(bench.device) - before) / 1e6)}
    return Row(bench.group, name, (built - start) * 1e6, seconds * 1e6, figures=figures)
