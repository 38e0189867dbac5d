"""Patched models of today's architectures, against stock with cuDNN's attention off. Every call has a new shape."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any

import torch

from tilewright.bench import runner
from tilewright.bench.changing_shapes import encoding
from tilewright.bench.jobs import JOBS
from tilewright.bench.model_subjects import BERT, GEMMA3, MODERN_BERT, QWEN3_5, QWEN3_8B, Subject
from tilewright.bench.models import on_our_kernels
from tilewright.bench.runner import Bench, FailedRow, Row
from tilewright.models.patch import patch
from tilewright.runtime.ambient import without_cudnn_attention
from tilewright.tuning import timing

_SETTLING_STEPS, _TIMED_STEPS = 2, 5
_GIB = 2**30


def measure(bench: Bench) -> Iterator[Row | FailedRow]:
    rows: dict[str, Callable[[Bench, str], Row]] = {
        f"{QWEN3_8B.name}, tw.patch itself": _patching,
        **{
            f"{subject.name}, batch 32": partial(encoding, subject=subject, batch=32, way="patch and enable")
            for subject in (BERT, MODERN_BERT)
        },
        f"{QWEN3_5.name}, fine-tuning": partial(_fine_tuning, subject=QWEN3_5, adapts=False),
        f"{GEMMA3.name}, LoRA": partial(_fine_tuning, subject=GEMMA3, adapts=True),
    }
    for name in filter(bench.wants, rows):
        yield bench.attempt(name, rows[name])


def _patching(bench: Bench, name: str) -> Row:
    """Its baseline is the time to build the model."""
    start = perf_counter()
    model = QWEN3_8B.build(bench.device, bench.tiny)
    built, before = perf_counter(), _bytes_in_use(bench)
    patch(model)
    seconds = perf_counter() - built
    figures = {"extra GPU memory, MB": (0.0, (_bytes_in_use(bench) - before) / 1e6)}
    return Row(bench.group, name, (built - start) * 1e6, seconds * 1e6, figures=figures)


def _bytes_in_use(bench: Bench) -> int:
    free, total = (0, 0) if bench.device == "cpu" else torch.cuda.mem_get_info()
    return total - free


def _fine_tuning(bench: Bench, name: str, subject: Subject, adapts: bool) -> Row:
    """Stock and ours take turns on one model and one optimizer. The first batch's loss and gradient are checked."""
    job = JOBS["padded"]._replace(subject=subject)
    model, requests = job.prepare(bench.device, bench.tiny, bench.seed)
    model.train()
    model = _with_lora(model) if adapts else model
    ours = partial(on_our_kernels, bench, model, "patch and enable")
    with without_cudnn_attention():
        expected = _loss_and_gradient_norm(model, requests[0])
    with ours():
        runner.compare(name, _loss_and_gradient_norm(model, requests[0]), expected)

    step, times, peaks = job.stepper(model, bench.tiny), [], []
    for request in requests[1 : 1 + bench.size(_SETTLING_STEPS + _TIMED_STEPS, 1)]:
        with ours():
            ours_us, our_peak = _time_and_peak(bench, partial(step, request))
        with without_cudnn_attention():
            stock_us, stock_peak = _time_and_peak(bench, partial(step, request))
        times.append((stock_us, ours_us))
        peaks.append((stock_peak, our_peak))
        bench.log(f"{list(request['input_ids'].shape)}: stock {stock_us / 1e3:.1f} ms, ours {ours_us / 1e3:.1f} ms")
    stock_peak, our_peak = map(max, zip(*peaks))
    return Row(
        bench.group, name, *runner.median_turn(times[-_TIMED_STEPS:]), figures={"peak GiB": (stock_peak, our_peak)}
    )


def _with_lora(model: Any) -> Any:
    import peft

    model.gradient_checkpointing_enable()
    return peft.get_peft_model(model, peft.LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear"))


def _loss_and_gradient_norm(model: Any, request: dict[str, Any]) -> list[torch.Tensor]:
    torch.manual_seed(0)  # for the adapters' dropout
    loss = model(**request, use_cache=False).loss
    loss.backward()
    norm = torch.nn.utils.get_total_norm([x.grad for x in model.parameters() if x.grad is not None])
    model.zero_grad()
    return [loss.detach(), norm]


def _time_and_peak(bench: Bench, step: Callable[[], Any]) -> tuple[float, float]:
    """The peak includes the weights and the optimizer's state. PyTorch does not track it on a CPU."""
    if bench.device == "cpu":
        return timing.wall_time([step]), float("nan")
    torch.cuda.reset_peak_memory_stats()
    return timing.wall_time([step]), torch.cuda.max_memory_allocated() / _GIB


GROUPS = {"architectures": measure}
