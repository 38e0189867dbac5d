"""Plans the experts layer, forward and backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.core import Planner, Spec
from tilewright.kernels import gemm
from tilewright.kernels.experts import gradients
from tilewright.kernels.experts.sort import SortedSlots, sort
from tilewright.kernels.gemm import Epilogue, Grouping, Groups, Indexed, Packed, Scatter, gates
from tilewright.kernels.gemm.activations import Activation
from tilewright.kernels.gemm.matrices import as_matrices, transposed
from tilewright.kernels.gemm.scatter import gather_rows, row_matrix
from tilewright.kernels.pointwise.copying import contiguous

# Up to this share of the experts, slots seldom meet at one, and a sort would save too few reads to pay for itself.
_UNSORTED_SHARE = 4
# A caller's pin of this field is for the products that scatter.
NO_SCATTER = (("fused_scatter", False),)


class Layer(NamedTuple):
    """Weights are operands [E, out, in], whichever way they are stored."""

    x: Spec  # [T, H]
    ids: Spec
    weights: Spec
    gate_up: Spec | Packed
    down: Spec | Packed
    gate_up_bias: Spec | None
    down_bias: Spec | None
    activation: Activation
    interleaved: bool
    expected: int


def forward(p: Planner, layer: Layer, keep: bool) -> list[Spec]:
    """The result. With `keep`, then all that `backward` needs: the pre-activations, gates first, and the routing."""
    x, ids, gated = as_matrices(layer.x), layer.ids, layer.activation.gated
    (experts, width, inner), (tokens, per_token) = layer.down.shape, ids.shape
    out, hidden = p.empty((tokens, width), x.dtype), p.empty((1, ids.numel, inner), x.dtype)
    kept = [p.empty((ids.numel, layer.gate_up.shape[1]), x.dtype)] if keep else []
    weights = contiguous(p, layer.weights)
    few = tokens == 1 or ids.numel * _UNSORTED_SHARE <= experts
    if few and not keep and not dict(p.policy.pins).get("fused_scatter"):
        ids = contiguous(p, ids)._replace(shape=(ids.numel,), strides=(1,))
        groups, source = Groups(Grouping.CHOSEN, ids), Indexed(x, per_token)
        scatter, saved = Scatter(per_token, ids, experts, factors=weights), []
    else:
        routing = sort(p, ids, experts)
        groups, source = routing.groups(expected=layer.expected), routing.gathered(x)
        scatter, saved = routing.scatter(weights), [*kept, *routing] if keep else []

    outputs = [hidden, *(gates.parts(as_matrices(kept[0]), gated) if keep else ())]
    terms = gates.group_parts([[], per_expert(layer.gate_up_bias)], gated, layer.interleaved)
    up = gates.weight_parts(layer.gate_up, gated, layer.interleaved)
    epilogue = Epilogue(gemm.affine, terms, layer.activation.forward)
    gemm.launch(p, outputs, source, up, epilogue, groups=groups, pins=NO_SCATTER)
    epilogue = Epilogue(gemm.affine, [[], per_expert(layer.down_bias)])
    gemm.launch(p, [as_matrices(out)], hidden, [layer.down], epilogue, groups=groups, scatter=scatter)
    return [out, *saved]


def backward(
    p: Planner, layer: Layer, grad: Spec, kept: Spec, routing: SortedSlots, wanted: Sequence[bool]
) -> list[Spec]:
    """The routing weights' gradient, then those that are wanted of: x, gate_up, down, and the two biases.

    In gate_up's place is the pre-activations' gradient, for `gate_up_gradient` to finish once this scratch is free.
    """
    for_x, for_gate_up, for_down, for_gate_up_bias, for_down_bias = wanted
    x, gated, weights = as_matrices(layer.x), layer.activation.gated, contiguous(p, layer.weights)
    groups, rows = routing.groups(expected=layer.expected), layer.ids.numel
    results: dict[int, Spec] = {}

    # Two products read the sorted gradient, one of them along K, where TMA cannot gather.
    wide = gather_rows(p, routing.gathered(as_matrices(grad)))
    hidden, pulled = (p.empty((1, rows, size), x.dtype) for size in (layer.down.shape[2], kept.shape[1]))
    gemm.launch(p, [hidden], wide, [flipped(layer.down)], gemm.PLAIN, groups=groups, pins=NO_SCATTER)
    bias = layer.down_bias and gradients.DownBias(
        row_matrix(as_matrices(layer.down_bias)), row_matrix(wide), contiguous(p, layer.ids)
    )
    halves = gates.parts(as_matrices(kept), gated), gates.parts(pulled, gated and not layer.interleaved)
    for_weights = gradients.activation_backward(
        p, layer.activation, hidden, *halves, gradients.RowWeights(routing.slots, weights), routing.filled, bias
    )

    if for_down:
        results[2] = weight_gradient(p, layer.down, wide, hidden, routing.ends)
    if for_down_bias and layer.down_bias:
        results[4] = bias_gradient(p, layer.down_bias, wide, routing.ends, gradients.RowWeights(routing.slots, weights))
    if for_gate_up:
        results[1] = pulled
    if for_gate_up_bias and layer.gate_up_bias:
        results[3] = bias_gradient(p, layer.gate_up_bias, pulled, routing.ends)
    if for_x:
        results[0] = p.empty(layer.x.shape, x.dtype)
        spare = wide if grad.shape == layer.x.shape else None
        scatter = routing.scatter()._replace(scratch=spare)
        gemm.launch(
            p, [as_matrices(results[0])], pulled, [flipped(layer.gate_up)], gemm.PLAIN, groups=groups, scatter=scatter
        )
    return [for_weights, *[results[place] for place in sorted(results)]]


def gate_up_gradient(p: Planner, layer: Layer, pulled: Spec, routing: SortedSlots) -> Spec:
    sorted_x = gather_rows(p, routing.gathered(as_matrices(layer.x)))
    return weight_gradient(p, layer.gate_up, pulled, sorted_x, routing.ends)


def weight_gradient(p: Planner, w: Spec | Packed, outer: Spec, inner: Spec, ends: Spec) -> Spec:
    """Each group's `outer.T @ inner`, [E, out, in], laid out as `w` is so that autograd need not copy it."""
    assert isinstance(w, Spec)
    _, rows, columns = w.shape
    by_rows = w.strides[2] == 1
    result = p.empty(w.shape, w.dtype, (rows * columns, *((columns, 1) if by_rows else (1, rows))))
    out, left, right = (result, outer, inner) if by_rows else (transposed(result), inner, outer)
    groups = Groups(Grouping.DEPTH, ends)
    gemm.launch(p, [out], transposed(left), [transposed(right)], gemm.PLAIN, groups=groups, pins=NO_SCATTER)
    return result


def bias_gradient(p: Planner, bias: Spec, rows: Spec, ends: Spec, routed: gradients.RowWeights | None = None) -> Spec:
    result = p.empty(bias.shape, bias.dtype)
    gradients.group_sums(p, as_matrices(result), rows, ends, routed)
    return result


def per_expert(bias: Spec | None) -> list[Spec]:
    if bias is None:
        return []
    (experts, width), (across, along) = bias.shape, bias.strides
    return [bias._replace(shape=(experts, 1, width), strides=(across, 0, along))]


def flipped(w: Spec | Packed) -> Spec | Packed:
    return w._replace(k_major=not w.k_major) if isinstance(w, Packed) else transposed(w)
