"""Training in FP8 against our own bf16: whole steps, and the loss after 500 of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from statistics import median
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from tilewright.bench.models.checks import check_step, loss_and_gradient_norm, peak_gib
from tilewright.bench.models.jobs import JOBS, language_loss
from tilewright.bench.models.subjects import QWEN3_8B, QWEN_MOE, SMALL_DENSE, Subject, random_tokens
from tilewright.bench.models.training import chains
from tilewright.bench.rivals import compiled_by_layer
from tilewright.bench.runner import Bench, FailedRow, Row
from tilewright.models.patch import fp8, patch
from tilewright.runtime.report import report
from tilewright.runtime.switch import enabled
from tilewright.tuning import timing

Setting = Callable[[Bench, Any], AbstractContextManager[Any]]

QWEN3_8 = Subject("Qwen3-8B, 8 layers", "qwen3", QWEN3_8B.sizes | {"num_hidden_layers": 8})
_MIXTRAL_MLP = {"hidden_size": 4096, "intermediate_size": 14336, "num_local_experts": 8, "num_experts_per_tok": 2}
_MIXTRAL_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
MIXTRAL = Subject(
    "Mixtral, 1 layer", "mixtral", {"num_hidden_layers": 1, "vocab_size": 32000, **_MIXTRAL_MLP, **_MIXTRAL_HEADS}
)
_WIDE = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "num_key_value_heads": 8}
SMALL = Subject("small Llama", "llama", SMALL_DENSE.sizes | _WIDE | {"head_dim": 128, "vocab_size": 4096})
_SETTLING_STEPS, _TIMED_STEPS = 2, 5
_TOLERANCE = 0.1  # of a first step's loss and gradient norm
_LEARNING_RATE, _WARMUP_SHARE = 1e-3, 0.1


def measure(bench: Bench) -> Iterator[Row | FailedRow]:
    rows: dict[str, Callable[[Bench, str], Row]] = {
        f"{x.name}, against bf16": partial(_steps, subject=x, baseline=_in_bf16) for x in (QWEN3_8, QWEN_MOE, MIXTRAL)
    }
    if "torchao" in bench.peers:
        rows[f"{QWEN3_8.name}, against torchao"] = partial(_steps, subject=QWEN3_8, baseline=_torchao)
    rows["loss after 500 steps"] = _converging
    for name in filter(bench.wants, rows):
        yield bench.attempt(name, rows[name])


@contextmanager
def _patched(bench: Bench, model: Any, in_fp8: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if bench.tiny:  # no layer of a tiny model would gain
            stack.enter_context(mock.patch.multiple(fp8, LEAST_SIZE=0, LEAST_ROWS=0, LEAST_ROWS_PER_EXPERT=0))
        stack.callback(patch(model, fp8=in_fp8).undo)
        stack.enter_context(enabled(bench.mode, device=bench.device))
        report(reset=True)
        yield
        if in_fp8 and "tilewright::fp8_quantize_activation_backward" not in report().ran:
            raise RuntimeError("no MLP ran in FP8")


_in_bf16, _in_fp8 = partial(_patched, in_fp8=False), partial(_patched, in_fp8=True)


@contextmanager
def _torchao(bench: Bench, model: Any) -> Iterator[None]:
    """Its fastest recipe, with a scale for each tensor. Each layer is compiled, and so is the loss."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    with ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(mock.patch.dict(module._modules))
        convert_to_float8_training(model.model, config=Float8LinearConfig(emulate=bench.tiny))
        if not bench.tiny:
            stack.enter_context(compiled_by_layer(model))
        yield


def _steps(bench: Bench, name: str, subject: Subject, baseline: Setting) -> Row:
    """Forward, backward, clipping and AdamW, on 8,192 tokens."""
    model, us, checked = subject.build(bench.device, bench.tiny, bench.seed), [], []
    tokens = random_tokens(model, bench.size(4, 1), bench.size(2048, 8))
    request = {"input_ids": tokens, "labels": tokens}
    step = partial(JOBS["packed"].stepper(model, bench.tiny), request)
    for setting in (_in_fp8, baseline):
        with setting(bench, model):
            checked.append(loss_and_gradient_norm(model, partial(language_loss, model, request)))
    check_step(name, checked[0], checked[1], _TOLERANCE)
    peaks = []
    for setting in (baseline, _in_fp8):
        with setting(bench, model):
            times = [timing.wall_time([step]) for _ in range(bench.size(_SETTLING_STEPS + _TIMED_STEPS, 1))]
            peaks.append(peak_gib(step, bench.device))
        us.append(median(times[-_TIMED_STEPS:]))
        bench.log(f"{', '.join([f'{time / 1e3:.1f}' for time in times])} ms")
    return Row(bench.group, name, us[0], us[1], figures={"peak GiB": (peaks[0], peaks[1])})


def _converging(bench: Bench, name: str) -> Row:
    (loss, us), (our_loss, our_us) = [_train(bench, setting) for setting in (_in_bf16, _in_fp8)]
    figures = {"final loss": (loss, our_loss), "% of bf16's": (100, 100 * our_loss / loss)}
    return Row(bench.group, name, us, our_us, figures=figures)


def _train(bench: Bench, setting: Setting) -> tuple[float, float]:
    """The mean loss of the last tenth of the steps, and the mean time of a step. No batch is seen twice."""
    model, steps, losses = SMALL.build(bench.device, bench.tiny, bench.seed).train(), bench.size(500, 2), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=_LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda i: min((i + 1) / steps / _WARMUP_SHARE, 1 - i / steps)
    )

    def step(tokens: Tensor) -> None:
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    with setting(bench, model):
        first, *others = [partial(step, tokens) for tokens in chains(bench, model, steps)]
        first()  # which compiles
        us = timing.wall_time(others)
    return torch.stack(losses[-max(steps // 10, 1) :]).mean().item(), us
