"""Users' jobs on whole models, each against the other ways of speeding up the same transformers model.

Stock always has cuDNN's attention off, since that takes 60 to 200 ms over each new shape. Ours is timed first, and so
pays for what cuBLAS and the allocator do at a new shape. The rivals that are slow to compile come last.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from random import Random
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.bench import rivals
from tilewright.bench.models import continuous_batching, vision_subjects
from tilewright.bench.models.changing_shapes import encoder_batches, first_states
from tilewright.bench.models.checks import (
    Way,
    check_step,
    float32_reference,
    loss_and_gradient_norm,
    on_our_kernels,
    require_replay,
)
from tilewright.bench.models.fine_tuning import Recipe, timed_steps
from tilewright.bench.models.jobs import on_device, padded_batch
from tilewright.bench.models.subjects import LLAMA, MODERN_BERT, QWEN3, QWEN3_8B, QWEN3_30B, Subject, forced_logits
from tilewright.bench.rivals import Setting, Timer, combined, time_rivals, timed_under
from tilewright.bench.runner import Bench, FailedRow, Row, free_memory
from tilewright.bench.scoreboard.names import LORA_JOINED, LORA_PADDED, LORA_SUBJECT
from tilewright.runtime.ambient import without_cudnn_attention
from tilewright.runtime.report import report
from tilewright.tuning import timing

COMPILE, LIGER = "torch.compile", "Liger"

_PROMPTS, _NEW_TOKENS, _TIMED_REQUESTS, _CHECKED_TOKENS = range(100, 1000), 64, 3, 8
_SERVED_REQUESTS, _ENCODER_BATCH = 128, 32
_SETTLING_STEPS, _STEPS, _TURNS = 3, 5, 3  # torch.compile captures its graph in the second step

_PADDED_RIVALS: dict[str, Setting] = {LIGER: rivals.liger, COMPILE: rivals.compiled_for_any_shape}
# SDPA gives a packed batch a dense mask. FlashAttention and FlexAttention skip the pairs of different documents.
_PACKED_RIVALS: dict[str, Setting] = {
    LIGER: rivals.liger,
    f"{LIGER} + FlashAttention": combined(rivals.liger, rivals.flash_attention),
    f"{LIGER} + FlexAttention": combined(rivals.liger, rivals.flex_attention),
    f"{COMPILE} + FlexAttention": combined(rivals.compiled_for_any_shape, rivals.flex_attention),
    COMPILE: rivals.compiled_for_any_shape,
}


class Entry(NamedTuple):
    unit: str  # what one time is for
    measure: Callable[[Bench, str], Row]


def measure(bench: Bench) -> Iterator[Row | FailedRow]:
    for name in filter(bench.wants, ENTRIES):
        free_memory()
        yield bench.attempt(name, ENTRIES[name].measure)


def _contest(bench: Bench, name: str, model: Any, way: Way, timer: Timer, settings: Mapping[str, Setting]) -> Row:
    with on_our_kernels(bench, model, way):
        report(reset=True)
        ours_us = timer()
        if not report().ran:
            raise RuntimeError(f"{name} ran none of our kernels")
        require_replay()
    bench.log(f"{name}, ours: {ours_us:,.1f} µs")
    with without_cudnn_attention():
        row = Row(bench.group, name, timer(), ours_us)
        bench.log(f"{name}, stock: {row.stock_us:,.1f} µs")
        return time_rivals(bench, row, {x: partial(timed_under, settings[x], model, timer) for x in settings})


def _generating(bench: Bench, name: str, subject: Subject) -> Row:
    """Whole greedy requests, prompt included, each at a new length. The first is checked, and the second warms up."""
    model, new_tokens = subject.build(bench.device, bench.tiny, bench.seed).eval(), bench.size(_NEW_TOKENS, 2)
    prompts = range(3, 8) if bench.tiny else _PROMPTS
    lengths = Random(bench.seed).sample(prompts, 2 + bench.size(_TIMED_REQUESTS, 1))
    first, second, *timed = [
        on_device(padded_batch([length], model.config.vocab_size, left=True), bench.device)
        | {"do_sample": False, "pad_token_id": 0}
        for length in lengths
    ]
    checked_tokens = bench.size(_CHECKED_TOKENS, 2)
    logits: Callable[[Any], Tensor] = partial(forced_logits, steps=checked_tokens, **first)
    reference = float32_reference(model, logits)

    def timer() -> float:
        reference.check(name, logits(model))
        model.generate(**second, max_new_tokens=checked_tokens)
        times = [timing.wall_time([partial(model.generate, **x, max_new_tokens=new_tokens)]) for x in timed]
        bench.log(f"prompts of {lengths[2:]} tokens: {_milliseconds(times)}")
        return median(times) / new_tokens

    static = partial(rivals.static_cache, length=prompts.stop + new_tokens)
    return _contest(bench, name, model, "patch and enable", timer, {rivals.STATIC_CACHE: static})


def _serving(bench: Bench, name: str) -> Row:
    return continuous_batching.serving(bench, name, _SERVED_REQUESTS, compiles=True)


def _fine_tuning(bench: Bench, name: str, recipe: Recipe) -> Row:
    return timed_steps(bench, name, recipe, _PADDED_RIVALS if recipe.job == "padded" else _PACKED_RIVALS)


@torch.no_grad()
def _encoding(bench: Bench, name: str) -> Row:
    model = MODERN_BERT.build(bench.device, bench.tiny, bench.seed).eval()
    first, *others = encoder_batches(bench, model, _ENCODER_BATCH)
    reference = float32_reference(model, partial(first_states, **first))

    def timer() -> float:
        reference.check(name, first_states(model, **first))
        times = [timing.wall_time([partial(first_states, model, **batch)]) for batch in others]
        bench.log(_milliseconds(times))
        return median(times)

    return _contest(bench, name, model, "patch and enable", timer, {COMPILE: rivals.compiled_for_any_shape})


def _image_training(bench: Bench, name: str) -> Row:
    """Everyone has channels last and cudnn.benchmark, and starts from the same weights."""
    torch.manual_seed(bench.seed)
    training = vision_subjects.resnet(vision_subjects.Setting(bench.device, bench.tiny, channels_last=True))
    weights = {key: x.clone() for key, x in training.model.state_dict().items()}

    def timer() -> float:
        training.model.load_state_dict(weights)
        found = loss_and_gradient_norm(training.model, training.loss)
        for _ in range(bench.size(_SETTLING_STEPS, 0)):
            training.step()
        times = [timing.wall_time([training.step] * bench.size(_STEPS, 1)) for _ in range(bench.size(_TURNS, 1))]
        bench.log(_milliseconds(times))
        check_step(name, found, expected)
        return median(times)

    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        expected = loss_and_gradient_norm(training.model, training.loss)
        compiled = {f"{COMPILE} with CUDA graphs": rivals.compiled_with_graphs}
        return _contest(bench, name, training.model, "enable", timer, compiled)


def _milliseconds(times: list[float]) -> str:
    return f"{', '.join([f'{us / 1e3:.1f}' for us in times])} ms"


ENTRIES = {
    **{
        f"Generating, {subject.name}": Entry("token", partial(_generating, subject=subject))
        for subject in (LLAMA, QWEN3_8B, QWEN3_30B)
    },
    f"Serving {_SERVED_REQUESTS} requests, {QWEN3_8B.name}": Entry("token", _serving),
    **{
        name: Entry("step", partial(_fine_tuning, recipe=recipe))
        for name, recipe in {
            f"Packed fine-tuning, {QWEN3.name}": Recipe(QWEN3, "packed"),
            LORA_PADDED: Recipe(LORA_SUBJECT, "padded", adapts=True),
            LORA_JOINED: Recipe(LORA_SUBJECT, "padding-free", adapts=True),
        }.items()
    },
    f"Encoding, {MODERN_BERT.name}": Entry("batch", _encoding),
    "Training ResNet-50": Entry("step", _image_training),
}
