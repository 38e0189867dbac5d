"""Training steps of vision models by `enable` alone, and the kernels of others that `mode="all"` still launches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from tilewright.bench import runner
from tilewright.bench.models.checks import check_step, loss_and_gradient_norm, peak_gib
from tilewright.bench.models.subjects import LLAMA, random_tokens
from tilewright.bench.models.vision_subjects import SUBJECTS, Setting, Training
from tilewright.bench.runner import Bench, FailedRow, Row
from tilewright.core import REGISTRY
from tilewright.core.policy import Mode
from tilewright.runtime.report import report
from tilewright.runtime.switch import enabled
from tilewright.tuning import timing

_CONVOLUTIONAL = ("ResNet-50", "ConvNeXt-T", "UNet")
_STEPS = 5
RANDOM = [op.name for op in REGISTRY.values() if op.draws]


def steps(bench: Bench) -> Iterator[Row | FailedRow]:
    for subject in SUBJECTS:
        layouts = {", channels first": False, ", channels last": True} if subject in _CONVOLUTIONAL else {"": False}
        for label, channels_last in layouts.items():
            if bench.wants(name := subject + label):
                yield bench.attempt(name, _step, subject, channels_last)


def _step(bench: Bench, name: str, subject: str, channels_last: bool) -> Row:
    training = _checked(bench, name, subject, channels_last, bench.mode)

    def timer() -> float:
        training.step()
        return timing.wall_time([training.step] * bench.size(_STEPS, 1))

    row = Row(bench.group, name, *runner.in_turns(timer, bench.mode, bench.size(3, 1), bench.device))
    row.figures["peak GiB"] = runner.in_turns(
        partial(peak_gib, training.step, bench.device), bench.mode, 1, bench.device
    )
    return row


def _checked(bench: Bench, name: str, subject: str, channels_last: bool, mode: Mode) -> Training:
    torch.manual_seed(bench.seed)
    training = SUBJECTS[subject](Setting(bench.device, bench.tiny, channels_last=channels_last))
    expected = loss_and_gradient_norm(training.model, training.loss)
    # The CPU's generator has another stream than ours.
    with enabled(mode, exclude=RANDOM if bench.device == "cpu" else (), device=bench.device):
        actual = loss_and_gradient_norm(training.model, training.loss)
    bench.log(f"{name}: loss and gradient norm {actual.tolist()}, and stock's {expected.tolist()}")
    check_step(name, actual, expected)
    return training


def own_kernels(bench: Bench) -> Iterator[Row | FailedRow]:
    for name in filter(bench.wants, SUBJECTS):
        yield bench.attempt(name, lambda _, name: _census(bench, name, _checked(bench, name, name, False, "all").step))
    if bench.wants(name := f"{LLAMA.name}, sampled generate"):
        yield bench.attempt(name, _generating)


def _generating(bench: Bench, name: str) -> Row:
    """In float32, where rounding seldom changes a sampled token."""
    model = LLAMA.build(bench.device, bench.tiny, bench.seed).float().eval()
    prompts = random_tokens(model, 2, bench.size(32, 4))
    options = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9, "pad_token_id": 0}

    def generate() -> Tensor:
        torch.manual_seed(0)
        return model.generate(
            prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=bench.size(8, 2), **options
        )

    if bench.device != "cpu":
        runner.check(name, generate, "all", bench.device)
    return _census(bench, name, generate)


def _census(bench: Bench, name: str, job: Callable[[], Any]) -> Row:
    stock, stock_us = foreign_kernels(job), timing.wall_time([job])
    with enabled("all", device=bench.device, count_unserved=True):
        job()
        report(reset=True)
        left, counts, ours_us = foreign_kernels(job), report(), timing.wall_time([job])
    for what, found in (("kernels of others", left), ("declined", counts.reasons), ("unserved", counts.unserved)):
        if found:
            bench.log(f"{name}, {what}: {dict(found)}")
    return Row(
        bench.group, name, stock_us, ours_us, figures={"launches of others' kernels": (stock.total(), left.total())}
    )


def foreign_kernels(job: Callable[[], Any]) -> Counter[str]:
    """Launches by name, without ours, copies and memsets."""
    with profile(activities=[ProfilerActivity.CUDA if torch.cuda.is_available() else ProfilerActivity.CPU]) as trace:
        job()
        timing.synchronize()
    events = [event for event in trace.events() if event.device_type.name == "CUDA" and not event.is_user_annotation]
    return Counter(
        [event.name[:120] for event in events if not event.name.startswith(("tilewright", "Memcpy", "Memset"))]
    )
