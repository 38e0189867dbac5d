"""The operators behind `tilewright.moe.experts`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core import Planner, Spec
from tilewright.core.dtypes import FLOATS, INDEX_DTYPES, short_name
from tilewright.kernels import gemm
from tilewright.kernels.experts import gradients, sort
from tilewright.kernels.experts.sort import SortedSlots
from tilewright.kernels.gemm import Epilogue, Grouping, Groups, Indexed, Scatter, activations, gates
from tilewright.kernels.gemm.matrices import as_matrices
from tilewright.kernels.gemm.row_matrices import row_matrix
from tilewright.kernels.gemm.scatter import NO_SCATTER, gather_rows
from tilewright.kernels.pointwise.copying import contiguous
from tilewright.operators.activations import plain_activation, require_backward, sample_activation
from tilewright.operators.checks import described
from tilewright.operators.define import PRODUCT, Case, Declaration, Gradients, Output, Sampler, SymInt, TensorLike
from tilewright.operators.moe.expert_weights import ExpertWeights, check_options, sample_format, weight_gradient
from tilewright.operators.moe.sort import SortSlots, sample_ids

# With at most one slot for this many experts, slots seldom share one, and a sort would cost more than it saves.
_UNSORTED_SHARE = 4
_OPTIONAL_GRADIENTS = ("x", "gate_up", "down", "gate_up_bias", "down_bias")  # in the order of `wanted`


class ExpertsLayer(Declaration):
    """The arguments that the forward and both backward operators share."""

    x: TensorLike
    gate_up: TensorLike
    down: TensorLike
    gate_up_bias: TensorLike | None
    down_bias: TensorLike | None
    weights: TensorLike
    ids: TensorLike
    gate_up_scales: TensorLike | None
    down_scales: TensorLike | None
    activation: str  # or empty for a callable, which runs between two grouped products and may take any width
    interleaved: bool
    transposed: bool
    expected: SymInt

    public = "tilewright.moe.experts"

    def projections(self) -> tuple[ExpertWeights, ExpertWeights]:
        return (
            ExpertWeights("gate_up", self.gate_up, self.gate_up_scales, self.gate_up_bias, self.transposed),
            ExpertWeights("down", self.down, self.down_scales, self.down_bias, self.transposed),
        )

    def checked_outputs(self) -> tuple[Output, Output]:
        """The result and the pre-activations. Raises if the arguments do not go together."""
        x, ids = self.x, self.ids
        gated = not self.activation or activations.named(self.activation).gated
        if len(x.shape) != 2 or len(ids.shape) != 2 or ids.shape[0] != x.shape[0] or self.weights.shape != ids.shape:
            raise ValueError(
                f"x {list(x.shape)}, ids {list(ids.shape)} and weights {list(self.weights.shape)} "
                "must be [T, H], [T, K] and [T, K]"
            )
        if x.dtype not in FLOATS or self.weights.dtype not in FLOATS or ids.dtype not in INDEX_DTYPES:
            kinds = [short_name(tensor.dtype) for tensor in (x, self.weights, ids)]
            raise ValueError("x and weights must be floats and ids int32 or int64, not {}, {} and {}".format(*kinds))
        up, down = self.projections()
        up_shape, (experts, width, inner) = up.checked_shape(x.dtype), down.checked_shape(x.dtype)
        pre_width = inner * (1 + gated) if self.activation else up_shape[1]
        if up_shape != (experts, pre_width, x.shape[1]):
            side = "2I" if gated else "I"
            layout = f"[E, H, {side}] and [E, I, H]" if self.transposed else f"[E, {side}, H] and [E, H, I]"
            raise ValueError(
                f"gate_up {list(self.gate_up.shape)} and down {list(self.down.shape)} must be {layout}, "
                f"for x {list(x.shape)} and activation={self.activation or 'a callable'!r}"
            )
        check_options(experts, gated, self.interleaved, self.expected)
        up.check_bias("gate_up_bias", (experts, pre_width), x.dtype)
        down.check_bias("down_bias", (experts, width), x.dtype)
        return Output((x.shape[0], width), x.dtype), Output((ids.shape[0] * ids.shape[1], pre_width), x.dtype)


def _case(name: str, tokens: Any, **rest: Any) -> Case:
    usual: Any = {"hidden": (2048, 96), "inner": (1024, 160), "experts": (32, 5), "slots": 4, "trains": False}
    return Case(f"experts, {name}", tokens=tokens, tuned=True, **usual | rest)


class Experts(ExpertsLayer, name="experts", **PRODUCT):
    keep: bool  # also return what the backward needs: the pre-activations, gates first, and the sorted slots

    cases = (
        _case("decode", (16, 3)),
        _case("training", (4096, 2053), trains=True),
        *[_case(f"MXFP4, T={n}", (n, min(n, 37)), format="MXFP4") for n in (1, 16, 4096)],
        *[_case(f"block fp8, T={n}", (n, min(n, 37)), format="BlockFP8") for n in (1, 4096)],
        _case("one packed row", 1, format="MXFP4", pins={"block_m": 1, "block_n": 4, "block_k": 1024, "num_warps": 1}),
    )

    @property
    def constants(self) -> tuple[str, ...]:  # type: ignore[override]
        packed = [w.name for w in self.projections() if w.scales is not None]
        return (*packed, *[f"{name}_scales" for name in packed])

    def outputs(self) -> list[Output]:
        result, pre = self.checked_outputs()
        return [result, pre, *SortSlots(self.ids, self.down.shape[0]).outputs()] if self.keep else [result]

    def plan(self, p: Planner, out: Spec, pre: Spec | None = None, *tables: Spec) -> None:
        x, ids, activation = as_matrices(self.x), self.ids, activations.named(self.activation)
        up, down = self.projections()
        up_operand, down_operand = up.operand(p), down.operand(p)
        (experts, _, inner), (tokens, per_token) = down_operand.shape, ids.shape
        hidden, weights = p.empty((1, ids.numel, inner), x.dtype), contiguous(p, self.weights)
        few = tokens == 1 or ids.numel * _UNSORTED_SHARE <= experts
        if few and not self.keep and not dict(p.policy.pins).get("fused_scatter"):
            ids = contiguous(p, ids)._replace(shape=(ids.numel,), strides=(1,))
            groups, source = Groups(Grouping.CHOSEN, ids), Indexed(x, per_token)
            scatter = Scatter(per_token, ids, experts, factors=weights)
        else:
            routing = SortedSlots(*(tables or [p.empty(shape, torch.int32) for shape in sort.shapes(ids, experts)]))
            sort.launch(p, ids, routing)
            groups, source, scatter = routing.groups(self.expected), routing.gathered(x), routing.scatter(weights)

        outputs = [hidden, *(gates.parts(as_matrices(pre), activation.gated) if pre else ())]
        terms = gates.group_parts(up.terms(), activation.gated, self.interleaved)
        halves = gates.weight_parts(up_operand, activation.gated, self.interleaved)
        epilogue = Epilogue(gemm.affine, terms, activation.forward)
        gemm.launch(p, outputs, source, halves, epilogue, groups=groups, pins=NO_SCATTER)
        epilogue = Epilogue(gemm.affine, down.terms())
        gemm.launch(p, [as_matrices(out)], hidden, [down_operand], epilogue, groups=groups, scatter=scatter)

    def save(self, out: Tensor, *kept: Tensor) -> Sequence[Tensor]:
        return kept

    def backward(self, needs: Any, grads: Sequence[Any], saved: list[Tensor]) -> Gradients:
        require_backward(self.public, self.activation)
        *layer, _keep = self.call.arguments_of(self)
        wanted = [getattr(needs, name) for name in _OPTIONAL_GRADIENTS]
        names = ["weights", *compress(_OPTIONAL_GRADIENTS, wanted)]
        found = dict(zip(names, ExpertsBackward.call(*layer, grads[0], saved, wanted)))
        del saved[0]  # Free the pre-activations before allocating gate_up's gradient, to lower peak memory.
        if needs.gate_up:
            found["gate_up"] = ExpertsGateUpGradient.call(*layer, found["gate_up"], saved)
        return {name: x.mT if self.transposed and name in ("gate_up", "down") else x for name, x in found.items()}

    def reference(self) -> list[Tensor]:
        x, (up, down) = self.x, [w.plain(self.x.dtype) for w in self.projections()]
        total = x.new_zeros(len(x), self.down.shape[2 if self.transposed else 1])
        for expert, (first, second) in enumerate(zip(up, down)):
            tokens, choices = torch.where(self.ids == expert)
            rows = F.linear(plain_activation(F.linear(x[tokens], *first), self.activation, self.interleaved), *second)
            total = total.index_add(0, tokens, (rows * self.weights[tokens, choices, None]).to(x.dtype))
        return [total]

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        (packing, unit), (activation, interleaved, parts) = sample_format(draw), sample_activation(draw)
        experts, hidden, inner = draw.size("experts", 8, least=1), draw.side("hidden", unit), draw.side("inner", unit)
        ids, transposed = sample_ids(draw, experts), not packing and draw.flag("transposed")
        x, weights = draw.view("x", (len(ids), hidden)), draw.view("weights", ids.shape, draw.wide("weights"))
        up = ExpertWeights.sample(draw, "gate_up", (experts, parts * inner, hidden), packing, transposed)
        down = ExpertWeights.sample(draw, "down", (experts, hidden, inner), packing, transposed)
        tensors = x, up.w, down.w, up.bias, down.bias, weights, ids, up.scales, down.scales
        return cls(*tensors, activation, interleaved, transposed, expected=0, keep=False)


class ExpertsBackward(ExpertsLayer, name="experts_backward", **PRODUCT):
    """Returns the routing weights' gradient, then the wanted ones of _OPTIONAL_GRADIENTS. A matrix's is [E, out, in].

    For gate_up it returns the pre-activations' gradient, which the next operator finishes once this scratch is free.
    """

    grad: TensorLike
    saved: list[TensorLike]
    wanted: list[bool]

    def outputs(self) -> list[Output]:
        (result, pre), (_, down) = self.checked_outputs(), self.projections()
        if (tuple(self.grad.shape), self.grad.dtype) != (result.shape, result.dtype):
            raise ValueError(f"the gradient is {described(self.grad)}, which the result was not")
        tensors = {name: getattr(self, name) for name in ["weights", *compress(_OPTIONAL_GRADIENTS, self.wanted)]}
        shapes = {name: (1, *pre.shape) if name == "gate_up" else x.shape for name, x in tensors.items()}
        return [down.gradient() if name == "down" else Output(shapes[name], x.dtype) for name, x in tensors.items()]

    def plan(self, p: Planner, grad_weights: Spec, *others: Spec) -> None:
        out, (pre, *tables) = dict(zip(compress(_OPTIONAL_GRADIENTS, self.wanted), others)), self.saved
        routing, activation, dtype = SortedSlots(*tables), activations.named(self.activation), self.x.dtype
        up, down = [w.backward_operand(p) for w in self.projections()]
        groups, routed = routing.groups(self.expected), gradients.RowWeights(routing.slots, contiguous(p, self.weights))

        # Two products read the sorted gradient, one of them along K, where TMA cannot gather.
        grad = gather_rows(p, routing.gathered(as_matrices(self.grad)))
        hidden = p.empty((1, self.ids.numel, down.shape[1]), dtype)
        grad_pre = out.get("gate_up") or p.empty((1, *pre.shape), dtype)
        gemm.launch(p, [hidden], grad, [down], gemm.PLAIN, groups=groups, pins=NO_SCATTER)
        bias = self.down_bias and row_matrix(as_matrices(self.down_bias))
        down_bias = bias and gradients.DownBias(bias, row_matrix(grad), contiguous(p, self.ids))
        gradients.activation_backward(
            p, activation, self.interleaved, hidden, pre, grad_pre, grad_weights, routed, routing.filled, down_bias
        )

        if "down" in out:
            weight_gradient(p, out["down"], grad, hidden, routing.ends)
        if "down_bias" in out:
            gradients.group_sums(p, out["down_bias"], grad, routing.ends, routed)
        if "gate_up_bias" in out:
            gradients.group_sums(p, out["gate_up_bias"], grad_pre, routing.ends)
        if "x" in out:
            scatter = routing.scatter()._replace(scratch=grad if self.grad.shape == self.x.shape else None)
            gemm.launch(p, [as_matrices(out["x"])], grad_pre, [up], gemm.PLAIN, groups=groups, scatter=scatter)


class ExpertsGateUpGradient(ExpertsLayer, name="experts_gate_up_gradient", **PRODUCT):
    pulled: TensorLike  # the pre-activations' gradient. The released schema fixes this name
    routing: list[TensorLike]

    def outputs(self) -> Output:
        (_, pre), (up, _) = self.checked_outputs(), self.projections()
        if (tuple(self.pulled.shape), self.pulled.dtype) != ((1, *pre.shape), pre.dtype):
            raise ValueError(f"the gradient is {described(self.pulled)}, which the pre-activations were not")
        return up.gradient()

    def plan(self, p: Planner, out: Spec) -> None:
        routing = SortedSlots(*self.routing)
        weight_gradient(p, out, self.pulled, gather_rows(p, routing.gathered(as_matrices(self.x))), routing.ends)
