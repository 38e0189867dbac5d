"""The adapters' share of LoRA layers that have one input: their updates, and the gradients of those."""

from __future__ import annotations

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core import Planner, Spec
from tilewright.core.dtypes import UP_TO_FLOAT32, compute_dtype
from tilewright.kernels import lora as kernels
from tilewright.operators.checks import described
from tilewright.operators.define import Declaration, Output, Sampler, ScalarLike, TensorLike
from tilewright.operators.derivatives import reference_gradients
from tilewright.operators.dropout_masks import reference_kept

_TRAITS: dict[str, Any] = {"static": ["scales", "rates"], "accumulates": True}


class Adapters(Declaration):
    """Each list has an entry for each adapter. Every layer has at least one."""

    x: TensorLike  # [rows, in]
    a: list[TensorLike]
    b: list[TensorLike]
    layers: list[int]
    scales: list[float]
    rates: list[float]  # of dropout
    kept: list[TensorLike | None]  # a dropout's mask, unless the next four give it
    seed: ScalarLike
    offset: ScalarLike
    resident_blocks: int
    vector: int
    dtype: torch.dtype  # of the products: the adapters' own, or autocast's

    def widths(self) -> list[int]:
        """Checks the arguments, and returns the width of each layer's result."""
        x, widths = self.x, dict[int, int]()
        if len(x.shape) != 2 or not x.shape[1]:
            raise ValueError(f"x must be [rows, in], with at least one column, not {list(x.shape)}")
        for a, b, layer, kept, rate in zip(self.a, self.b, self.layers, self.kept, self.rates, strict=True):
            check_adapter(x, a, b, widths.setdefault(layer, b.shape[0]) if b.shape else 0)
            if kept is not None and (kept.dtype is not torch.bool or kept.shape != x.shape):
                raise ValueError(f"a mask must be bool {list(x.shape)}, not {described(kept)}")
            if not 0 <= rate < 1 or (rate and kept is None and x.shape[1] % self.vector):
                raise ValueError(f"a dropout of {rate} cannot be computed for {described(x)}")
        if not widths or sorted(widths) != list(range(len(widths))):
            raise ValueError(f"the layers must be numbered from 0, and are {self.layers}")
        return [widths[layer] for layer in sorted(widths)]

    def hidden_output(self, given: Any) -> Output:
        shape = self.x.shape[0], kernels.hidden_width([a.shape[0] for a in self.a])
        if given is not None and (tuple(given.shape), given.dtype) != (shape, torch.float32):
            raise ValueError(f"hidden must be float32 {list(shape)}, not {described(given)}")
        return Output(shape, torch.float32)

    def planned(self) -> tuple[list[kernels.AdapterSpecs], kernels.DropoutState, torch.dtype]:
        rates = self.rates if self.x.numel else [0.0] * len(self.rates)
        adapters = list(map(kernels.AdapterSpecs, self.a, self.b, self.layers, self.scales, rates, self.kept))
        return adapters, self._state(), self.dtype

    def _state(self) -> kernels.DropoutState:
        return kernels.DropoutState(self.seed, self.offset, self.resident_blocks, self.vector)

    def plain_updates(self, x: Tensor, all_a: Any, all_b: Any) -> list[Tensor]:
        """For each layer, as PEFT computes them, and then `hidden`."""
        updates: list[Any] = [0] * (max(self.layers) + 1)
        index, earlier, hidden = torch.arange(x.numel(), device=x.device).view(x.shape), 0, []
        for a, b, layer, scale, rate, kept in zip(all_a, all_b, self.layers, self.scales, self.rates, self.kept):
            if rate and kept is None and x.numel():
                kept, earlier = reference_kept(index, self._state(), x.numel(), earlier, rate), earlier + 1
            dropped = x.to(self.dtype) if kept is None else x.to(self.dtype) * kept / (1 - rate)
            low = F.linear(dropped, a.to(self.dtype))
            updates[layer] = updates[layer] + F.linear(low, b.to(self.dtype)) * scale
            hidden.append(F.pad(low * scale, (0, kernels.hidden_width([len(a)]) - len(a))))
        return [*updates, torch.cat(hidden, 1).to(compute_dtype(self.dtype))]


def check_adapter(x: Any, a: Any, b: Any, width: int) -> None:
    for name, tensor in (("x", x), ("lora_a", a), ("lora_b", b)):
        if tensor.dtype not in UP_TO_FLOAT32:
            raise TypeError(f"{name} must be bfloat16, float16 or float32, and is {described(tensor)}")
    if len(a.shape) != 2 or not a.shape[0] or a.shape[1] != x.shape[-1] or tuple(b.shape) != (width, a.shape[0]):
        expected = f"[rank, {x.shape[-1]}] and [{width}, rank], with a rank of at least 1"
        raise ValueError(f"lora_a and lora_b must be {expected}, not {list(a.shape)} and {list(b.shape)}")


class LoraUpdates(Adapters, name="lora_updates", **_TRAITS):
    """Returns each layer's bias plus its updates, for the base product to add to, and then `hidden` if not given."""

    biases: list[TensorLike | None]
    hidden: TensorLike | None

    def outputs(self) -> list[Output]:
        widths = self.widths()
        for bias, width in zip(self.biases, widths, strict=True):
            if bias is not None and tuple(bias.shape) != (width,):
                raise ValueError(f"bias must be [{width}], not {list(bias.shape)}")
        updates = [Output((self.x.shape[0], width), self.x.dtype) for width in widths]
        hidden = self.hidden_output(self.hidden)
        return [*updates, hidden] if self.hidden is None else updates

    def plan(self, p: Planner, *outputs: Spec) -> None:
        launcher = kernels.Launcher(p, self.x, *self.planned())
        if not self.hidden:
            launcher.hidden(outputs[-1])
        launcher.updates(outputs, self.hidden or outputs[-1], self.biases)

    def reference(self) -> list[Tensor]:
        *updates, hidden = self.plain_updates(self.x, self.a, self.b)
        updates = updates if self.hidden is None else self._from_hidden(self.hidden)
        results = [(y if bias is None else y + bias).to(self.x.dtype) for y, bias in zip(updates, self.biases)]
        return [*results, hidden] if self.hidden is None else results

    def _from_hidden(self, hidden: Tensor) -> list[Tensor]:
        updates: list[Any] = [0] * len(self.biases)
        parts = hidden.split([kernels.hidden_width([len(a)]) for a in self.a], 1)
        for part, b, layer in zip(parts, self.b, self.layers):
            updates[layer] = updates[layer] + F.linear(part[:, : b.size(1)].to(self.dtype), b.to(self.dtype))
        return updates

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        shared = sample_adapters(draw, draw.pick("layers", ([0], [0, 1, 2], [0, 0, 1]), costly=True))
        widths, shape = (adapters := Adapters(*shared)).widths(), adapters.hidden_output(None).shape
        hidden = draw.view("hidden", shape, torch.float32) if draw.flag("has_hidden") else None
        biases = [draw.maybe(f"bias_{layer}", width) for layer, width in enumerate(widths)]
        return cls(*shared, biases, hidden)  # type: ignore[call-arg]


class LoraGradients(Adapters, name="lora_gradients", **_TRAITS):
    """Returns the gradient of each `a`, of each `b`, and then if it is wanted the adapters' share of x's."""

    grads: list[TensorLike]  # one for each layer
    hidden: TensorLike
    wants_x: bool

    def outputs(self) -> list[Output]:
        x = self.x
        expected = [((x.shape[0], width), x.dtype) for width in self.widths()]
        if [(tuple(grad.shape), grad.dtype) for grad in self.grads] != expected:
            raise ValueError(f"the gradients must be like the layers' results, not {list(map(described, self.grads))}")
        self.hidden_output(self.hidden)
        return [Output(t.shape, t.dtype) for t in (*self.a, *self.b, *[x] * self.wants_x)]

    def plan(self, p: Planner, *outputs: Spec) -> None:
        count = len(self.a)
        grad_x, grad_as, grad_bs = outputs[-1] if self.wants_x else None, outputs[:count], outputs[count : 2 * count]
        kernels.Launcher(p, self.x, *self.planned()).gradients(grad_x, grad_as, grad_bs, self.grads, self.hidden)

    def reference(self) -> list[Tensor]:
        def updates(*leaves: Tensor) -> list[Tensor]:
            return self.plain_updates(leaves[-1], leaves[: len(self.a)], leaves[len(self.a) : -1])

        gradients = reference_gradients(updates, [*self.a, *self.b, self.x], self.grads)
        return list(gradients if self.wants_x else gradients[:-1])


def sample_adapters(draw: Sampler, layers: list[int]) -> tuple[Any, ...]:
    """The fields of Adapters."""
    draw.limit_dtypes(UP_TO_FLOAT32)
    masks = draw.pick("masks", (None, "computed", "given"), costly=True)
    rows, columns = draw.size("tokens"), draw.side("in", 8 if masks == "computed" else 0) or 8
    x, dtype = draw.view("x", (rows, columns), spread=draw.magnitude("x")), draw.wide("adapters")
    rank, widths = draw.pick("rank", (16, 8, 3, 80), costly=True), [draw.side(f"out_{layer}") for layer in layers]
    a = [draw.weights(f"a_{i}", rank, columns, dtype=dtype) for i in range(len(layers))]
    b = [draw.weights(f"b_{i}", widths[layers.index(layer)], rank, dtype=dtype) for i, layer in enumerate(layers)]
    kept = [draw.view(f"kept_{i}", x.shape, torch.bool) if masks == "given" else None for i in range(len(layers))]
    scales, rates = [draw.pick("scale", (2.0, -0.3))] * len(layers), [0.25 if masks else 0.0] * len(layers)
    state = draw.pick("seed", (7, -(2**62))), draw.pick("offset", (0, 2**34 - 4)), 2, draw.pick("vector", (4, 8))
    return x, a, b, layers, scales, rates, kept, *state, dtype
