"""Whole fine-tuning steps, at a new shape each time, against stock with cuDNN's attention off."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from random import Random
from statistics import median
from typing import Any, NamedTuple

import torch

from tilewright.bench import rivals, runner
from tilewright.bench.models.checks import check_step, loss_and_gradient_norm, loss_and_gradients, on_our_kernels
from tilewright.bench.models.jobs import JOBS, Request, language_loss, on_device, packed_documents
from tilewright.bench.models.subjects import GEMMA3, QWEN3, QWEN3_8B, QWEN_MOE_12, SMALL_DENSE, Subject, with_lora
from tilewright.bench.models.training import converging
from tilewright.bench.runner import GIB, Bench, FailedRow, Row
from tilewright.runtime.ambient import without_cudnn_attention
from tilewright.tuning import timing

_SETTLING_STEPS, _TIMED_STEPS = 2, 5
_TOLERANCE = 1 / 32  # of a first step's loss and gradient norm
_SHORT_PACK, _LONG_PACK = 12_800, 128_000
_PEERS: dict[str, rivals.Setting] = {"liger": rivals.liger, "compile": rivals.compiled_for_any_shape}


class _Autocasting(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, **request: Any) -> Any:
        with torch.autocast(self.model.device.type, torch.bfloat16):
            return self.model(**request)


class Recipe(NamedTuple):
    subject: Subject
    job: str
    adapts: bool = False  # by LoRA, with gradient checkpointing
    master_weights: bool = False  # in float32, under autocast

    def prepare(self, bench: Bench, **lora: Any) -> tuple[Any, list[Request]]:
        model, requests = JOBS[self.job]._replace(subject=self.subject).prepare(bench.device, bench.tiny, bench.seed)
        if self.master_weights:
            model = _Autocasting(model.float())
        if self.adapts:
            model.gradient_checkpointing_enable()
            model = with_lora(model, on_experts="num_experts" in self.subject.sizes, **lora)
        return model.train(), requests


def measure(bench: Bench) -> Iterator[Row | FailedRow]:
    steps = {
        f"{QWEN3.name}, full, packed": Recipe(QWEN3, "packed"),
        f"{QWEN3.name}, float32 weights, packed": Recipe(QWEN3, "packed", master_weights=True),
        **{f"{x.name}, LoRA": Recipe(x, "padded", adapts=True) for x in (QWEN3, GEMMA3, QWEN3_8B, QWEN_MOE_12)},
        **{f"{x.name}, LoRA, padding-free": Recipe(x, "padding-free", adapts=True) for x in (QWEN3_8B, QWEN_MOE_12)},
    }
    rows: dict[str, Callable[[Bench, str], Row]] = {name: partial(timed_steps, recipe=x) for name, x in steps.items()}
    rows["memory of a pack ten times as long"] = _long_pack
    for kind, adapts in (("all weights", False), ("adapters", True)):
        rows[f"loss after 200 steps, {kind}"] = partial(converging, subject=SMALL_DENSE, adapts=adapts)
        for job in ("padded", "packed"):
            rows[f"gradient error, {kind}, {job}"] = partial(_gradient_error, recipe=Recipe(QWEN3, job, adapts))
    for name in filter(bench.wants, rows):
        yield bench.attempt(name, rows[name])


def timed_steps(bench: Bench, name: str, recipe: Recipe, peers: Mapping[str, rivals.Setting] | None = None) -> Row:
    """Each rival in turn trains one model on the same batches. The peers default to those of `--peer`.

    Ours goes first, so that it pays for what cuBLAS and the allocator do at a new shape. Each rival's loss and gradient
    norm on a first batch are compared with stock's at the same weights.
    """
    model, (first, *requests) = recipe.prepare(bench)
    inner = model.get_base_model() if recipe.adapts else model.model if recipe.master_weights else model
    requests = requests[: bench.size(_SETTLING_STEPS + _TIMED_STEPS, 1)]
    step, figures, peak = JOBS[recipe.job].stepper(model, bench.tiny), {}, {}
    loss_and_norm = partial(loss_and_gradient_norm, model, partial(language_loss, model, first))

    def timer(rival: str, setting: rivals.Setting) -> float:
        expected = loss_and_norm()
        with setting(inner):
            found = expected if rival == "stock" else loss_and_norm()
            times, peaks = zip(*[_time_and_peak(bench, partial(step, request)) for request in requests])
        bench.log(f"{rival}: {', '.join([f'{time / 1e3:.1f}' for time in times])} ms, {max(peaks):.2f} GiB")
        check_step(f"{name} ({rival})", found, expected, _TOLERANCE)
        peak[rival] = max(peaks)
        if rival not in ("ours", "stock"):
            figures[f"peak GiB, {rival} in our place"] = peak["stock"], peak[rival]
        return median(times[-_TIMED_STEPS:])

    if peers is None:
        peers = {peer: setting for peer, setting in _PEERS.items() if peer in bench.peers}
    with without_cudnn_attention():
        ours_us = timer("ours", lambda _: on_our_kernels(bench, model, "patch and enable"))
        runner.free_memory()  # stock's larger tensors would not fit the blocks that ours left
        row = Row(bench.group, name, timer("stock", nullcontext), ours_us, figures=figures)
        figures["peak GiB"] = peak["stock"], peak["ours"]
        return rivals.time_rivals(bench, row, {peer: partial(timer, peer, setting) for peer, setting in peers.items()})


def _long_pack(bench: Bench, name: str) -> Row:
    """Both figures are ours, and the short pack is the baseline. Stock's mask alone would take 15 GiB."""
    model, _ = Recipe(QWEN3, "packed", adapts=True).prepare(bench)
    step, found = JOBS["packed"].stepper(model, bench.tiny), []
    with on_our_kernels(bench, model, "patch and enable"):
        for tokens in (_SHORT_PACK, _SHORT_PACK, bench.size(_LONG_PACK, 2 * _SHORT_PACK)):  # the first one compiles
            request = packed_documents(Random(bench.seed), model.config.vocab_size, bench.tiny, tokens)[0]
            request = on_device(request, bench.device)
            resting = 0 if bench.device == "cpu" else torch.cuda.memory_allocated() / GIB
            us, peak = _time_and_peak(bench, partial(step, request))
            found.append((us, peak - resting))
    (short_us, short), (long_us, long) = found[1:]
    return Row(bench.group, name, short_us, long_us, figures={"GiB above the weights and state": (short, long)})


def _gradient_error(bench: Bench, name: str, recipe: Recipe) -> Row:
    """Of all gradients as one vector, against a float32 copy. Adapters start at random, and have no dropout."""
    model, (request, *_) = recipe.prepare(bench, lora_dropout=0.0, init_lora_weights=False)
    twin = copy.deepcopy(model).float()
    if not recipe.adapts:
        twin.gradient_checkpointing_enable()  # float32 attention would keep every layer's scores
    exact = loss_and_gradients(twin, partial(language_loss, twin, request))[1]
    del twin

    def time_and_error() -> tuple[float, float]:
        step = partial(loss_and_gradients, model, partial(language_loss, model, request))
        found = step()[1]
        errors = torch.stack([(x.float() - wanted).norm() for x, wanted in zip(found, exact)])
        us = timing.wall_time([step])
        return us, (100 * errors.norm() / torch.nn.utils.get_total_norm(exact)).item()

    with without_cudnn_attention():
        stock_us, stock_error = time_and_error()
    with on_our_kernels(bench, model, "patch and enable"):
        our_us, our_error = time_and_error()
    return Row(bench.group, name, stock_us, our_us, figures={"error, %": (stock_error, our_error)})


def _time_and_peak(bench: Bench, step: Callable[[], Any]) -> tuple[float, float]:
    """The peak includes the weights and the optimizer's state. PyTorch does not track it on a CPU."""
    if bench.device == "cpu":
        return timing.wall_time([step]), float("nan")
    torch.cuda.reset_peak_memory_stats()
    return timing.wall_time([step]), torch.cuda.max_memory_allocated() / GIB
