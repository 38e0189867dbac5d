"""Training: the time and memory of a forward and backward pass, and the loss after 200 steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.bench import rivals, runner
from tilewright.bench.models.checks import Way, check_model, on_our_kernels, peak_gib, ways_for
from tilewright.bench.models.subjects import (
    LLAMA,
    QWEN_MOE_TWELFTH,
    SMALL_DENSE,
    SMALL_MOE,
    Subject,
    random_tokens,
    with_lora,
)
from tilewright.bench.runner import Bench, FailedRow, Row
from tilewright.tuning import timing

_DEEPEST = "model.layers.0.self_attn.v_proj.weight"  # its gradient has been through every layer
_STOCK_SEEDS = 3


def language_models(bench: Bench) -> Iterator[Row | FailedRow]:
    for subject in (LLAMA, QWEN_MOE_TWELFTH):
        model = subject.build(bench.device, bench.tiny).train()
        step = partial(_language_step, random_tokens(model, bench.size(4, 1), bench.size(2048, 8)))
        for way in ways_for(subject):
            yield bench.attempt(f"{subject.name}, {way}", _timed_step, model, step, way)
        del model  # otherwise it would count in the next model's peak memory


def resnet(bench: Bench) -> Iterator[Row | FailedRow]:
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]} if bench.tiny else {}  # the default is ResNet-50
    with torch.device(bench.device):
        model = ResNetForImageClassification(ResNetConfig(num_labels=1000, **sizes)).train()
        batch, side = bench.size(64, 2), bench.size(224, 16)
        images, labels = torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))

    def step(images: Tensor, network: Any) -> tuple[Tensor, Tensor]:
        with torch.autocast(bench.device, torch.bfloat16, enabled=network is model):  # not for the float32 copy
            loss = network(images, labels=labels).loss
        # At the start of training, batch norm makes the deeper gradients chaotic.
        return _backward(network, loss, "classifier.1.weight")

    for name, layout in (("channels first", torch.contiguous_format), ("channels last", torch.channels_last)):
        name, model = f"ResNet-50, enable, {name}", model.to(memory_format=layout)
        yield bench.attempt(name, _timed_step, model, partial(step, images.to(memory_format=layout)), "enable")


def _language_step(tokens: Tensor, model: Any) -> tuple[Tensor, Tensor]:
    return _backward(model, model(tokens, labels=tokens, use_cache=False).loss, _DEEPEST)


def _backward(model: Any, loss: Tensor, checked: str) -> tuple[Tensor, Tensor]:
    loss.backward()
    gradient = model.get_parameter(checked).grad
    model.zero_grad()
    return loss.detach(), gradient


def _timed_step(bench: Bench, name: str, model: Any, run: Callable[[Any], Any], way: Way) -> Row:
    ours, step = partial(on_our_kernels, bench, model, way), partial(run, model)
    reference = check_model(bench, name, model, run, way)
    timer = partial(timing.model_time, step, bench.size(3, 1))
    row = Row(bench.group, name, *runner.alternate(timer, ours, turns=bench.size(3, 1)))
    peak = partial(peak_gib, step, bench.device)
    row.figures["peak GiB"] = stock_peak, _ = runner.alternate(peak, ours, turns=1)

    def peer_us(peer: str) -> float:
        model.zero_grad()  # an earlier peer may have failed halfway
        with _PEERS[peer](model):
            reference.check(peer, step())
            row.figures[f"peak GiB, {peer} in our place"] = stock_peak, peak()
            return timer()

    peers = [peer for peer in _PEERS if peer in bench.peers and way == "patch and enable"]
    return rivals.time_rivals(bench, row, {peer: partial(peer_us, peer) for peer in peers})


def convergence(bench: Bench) -> Iterator[Row | FailedRow]:
    for subject in (SMALL_DENSE, SMALL_MOE):
        yield bench.attempt(subject.name, converging, subject)


def converging(bench: Bench, name: str, subject: Subject, adapts: bool = False) -> Row:
    """Ours repeats the first of stock's runs. A seed sets both the weights and the order of the data."""
    model = subject.build(bench.device, bench.tiny).train()
    check_model(bench, name, model, partial(_language_step, chains(bench, model, 1)[0]), "patch and enable")

    losses, times = zip(*(_train(bench, subject, seed, adapts, with_ours=False) for seed in range(_STOCK_SEEDS)))
    loss, time = _train(bench, subject, 0, adapts, with_ours=True)
    figures = {
        "final loss": (losses[0], loss),
        "stock's seed-to-seed spread, and our gap to stock": (max(losses) - min(losses), abs(loss - losses[0])),
    }
    return Row(bench.group, name, times[-1], time, figures=figures)


def _train(bench: Bench, subject: Subject, seed: int, adapts: bool, with_ours: bool) -> tuple[float, float]:
    """The mean loss of the last tenth of the steps, and the median time of a step."""
    model, losses = subject.build(bench.device, bench.tiny, seed).train(), []
    model = with_lora(model).train() if adapts else model
    batches, optimizer = chains(bench, model, bench.size(200, 2)), torch.optim.AdamW(model.parameters(), lr=2e-3)

    def step(tokens: Tensor) -> None:
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    with on_our_kernels(bench, model, "patch and enable") if with_ours else nullcontext():
        times = sorted(timing.wall_time([partial(step, tokens)]) for tokens in batches)
    return torch.stack(losses[-max(len(losses) // 10, 1) :]).mean().item(), times[len(times) // 2]


def chains(bench: Bench, model: Any, batches: int) -> Tensor:
    """Text in which each token has four successors, the same in every run. So the least loss is log 4, or 1.39."""
    vocabulary, shape = model.config.vocab_size, (batches, bench.size(16, 1))
    successors = torch.randint(vocabulary, (vocabulary, 4), generator=torch.Generator().manual_seed(0))
    columns = [torch.randint(vocabulary, shape)]
    for _ in range(bench.size(128, 8) - 1):
        columns.append(successors[columns[-1], torch.randint(4, shape)])
    return torch.stack(columns, -1).to(bench.device)


_PEERS: dict[str, rivals.Setting] = {"compile": rivals.compiled_by_layer, "liger": rivals.liger}
