"""Other libraries' experts layers. Each gets its inputs in the form that it likes best, before any timing."""

from __future__ import annotations

import math
from functools import partial

import torch

from tilewright.bench.expert_layers import Inputs
from tilewright.tuning.timing import Call


def _flag_gems(inputs: Inputs) -> Call:
    from flag_gems.fused.fused_moe import fused_experts_impl

    x, gate_up, down, ids, weights = inputs
    return partial(fused_experts_impl, x, gate_up, down, weights, ids.int())


def _triton_kernels(inputs: Inputs) -> Call:
    from triton_kernels import matmul_ogs as ogs
    from triton_kernels.swiglu import swiglu_fn
    from triton_kernels.tensor import make_ragged_tensor_metadata
    from triton_kernels.topk import topk

    x, gate_up, down, ids, weights = inputs
    count, k = len(down), ids.shape[1]
    # Its SwiGLU takes interleaved columns and adds 1 to the up half, which a bias takes off again.
    interleaved = torch.stack(gate_up.chunk(2, 1), 2).flatten(1, 2)
    bias = torch.zeros(interleaved.shape[:2], device=x.device)
    bias[:, 1::2] = -1
    swiglu = ogs.FusedActivation(ogs.FnSpecs("swiglu", swiglu_fn, ("alpha", "limit"), reduction_n=2), (1.0, math.inf))
    # Given the ids, its top-k searches for nothing: it reads their weights and builds the routing mask.
    scores, chosen = weights.new_zeros(len(x), count).scatter_(1, ids, weights), ids.int()

    def call() -> torch.Tensor:
        sparse = topk(scores, k, apply_softmax=False, y_indx=chosen)
        mask = sparse.mask_metadata
        by_expert, by_token = mask.col_sorted_indx, mask.row_sorted_indx
        ragged = make_ragged_tensor_metadata(mask.col_sum, len(by_token))
        routing = ogs.RoutingData(sparse.vals.flatten()[by_expert], mask.col_sum, count, k, ragged)
        gather, scatter = ogs.GatherIndx(by_expert, by_token), ogs.ScatterIndx(by_token, by_expert)
        hidden = ogs.matmul_ogs(x, interleaved.mT, bias, routing, gather_indx=gather, fused_activation=swiglu)
        return ogs.matmul_ogs(hidden, down.mT, None, routing, scatter_indx=scatter, gammas=routing.gate_scal)

    return call


# Each peer, with the module that it needs.
PEERS = {"flaggems": ("flag_gems", _flag_gems), "triton_kernels": ("triton_kernels", _triton_kernels)}
