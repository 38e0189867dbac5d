"""`tilewright.nn.gated_delta_rule`, and the two operators behind it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.compat import is_any_autocast_enabled
from tilewright.core import Planner, Spec
from tilewright.core.dtypes import UP_TO_FLOAT32, compute_dtype
from tilewright.kernels import delta_rule as kernels
from tilewright.operators.checks import autocast, described, require_floats, require_same_shape
from tilewright.operators.define import Case, Declaration, Gradients, Output, Sampler, TensorLike
from tilewright.operators.documents import require_cu_seqlens, sample_cu_seqlens

_DIFFERENTIABLE = ("q", "k", "v", "g", "beta", "initial_state")
_QWEN: dict[str, Any] = {"key_heads": (16, 1), "head_sizes": (128, 128), "batch": (4, 2)}


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    normalize_qk: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Compute Gated DeltaNet's linear attention, as in Qwen3.5 and Qwen3-Next.

    It returns the result, in v's shape and dtype, and the final state or None. Each head has a state S of `[K, V]`,
    and each token does this:

    ```
    S = exp(g) * S
    S = S + beta * outer(k, v - k @ S)
    out = scale * q @ S
    ```

    Prefer bfloat16, which multiplies in chunks of 64 tokens and carries the state in float32. float16 and float32
    multiply in float32, in chunks of 16. Up to four tokens without `cu_seqlens` run the recurrence itself. The forward
    saves only its inputs, gradients repeat bit for bit, and a new length compiles nothing.

    Args:
        q: `[B, T, G, K]`, in bfloat16, float16 or float32. K is at most 256.
        k: Like q.
        v: `[B, T, H, V]`. G divides H, and head h uses key head `h // (H // G)`.
        g: `[B, T, H]`, the log of the decay, in any float dtype. -inf clears the state. From -128 down, its gradient
            is zero.
        beta: `[B, T, H]`, in any float dtype.
        scale: None is `1 / sqrt(K)`.
        initial_state: `[B or documents, H, K, V]`. None is zero.
        output_final_state: Also return the last state, in float32. A gradient may flow through it.
        normalize_qk: First divide each q and k by `sqrt(sum(x * x) + 1e-6)`.
        cu_seqlens: int32 or int64 `[documents + 1]` on the device, where B is 1. Each document has its own state, and
            may be empty. It must rise from 0 to T, or a device-side assertion fails.

    Example:
        ```python
        q, k, v = torch.randn(3, 1, 20, 2, 16, device=device)
        g, beta = -torch.rand(1, 20, 2, device=device), torch.rand(1, 20, 2, device=device)
        out, state = tw.nn.gated_delta_rule(q, k, v, g, beta, normalize_qk=True, output_final_state=True)
        ```

    Edge cases:
        - A NaN or an infinity can reach the earlier tokens of its own chunk, but no other document.
        - The recurrence diverges where `beta` times a key's squared length is over 2, and a chunk may overflow first.
        - In bfloat16, where nearly all keys are parallel and nothing decays, a chunk sums terms that cancel. Errors
          can then be over twice those of a bfloat16 recurrence, which `verify` reports.
    """
    if is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)
    results = DeltaRule.call(q, k, v, g, beta, initial_state, cu_seqlens, scale, normalize_qk, output_final_state)
    return results[0], results[1] if output_final_state else None


class _Arguments(Declaration):
    q: TensorLike
    k: TensorLike
    v: TensorLike
    g: TensorLike
    beta: TensorLike
    initial_state: TensorLike | None
    cu_seqlens: TensorLike | None
    scale: float | None
    normalize_qk: bool

    def shared_arguments(self) -> tuple[Any, ...]:
        tensors = self.q, self.k, self.v, self.g, self.beta, self.initial_state, self.cu_seqlens
        return *tensors, self.scale, self.normalize_qk

    def problem(self) -> kernels.DeltaProblem:
        """Raises if the arguments do not go together."""
        q, k, v, state = self.q, self.k, self.v, self.initial_state
        if fault := _fault_in(q, k, v):
            raise ValueError(f"{fault}; q is {described(q)}, k is {described(k)}, v is {described(v)}")
        require_floats(g=self.g, beta=self.beta, initial_state=state)
        if tuple(self.g.shape) != tuple(v.shape[:3]):
            raise ValueError(f"g must be [batch, length, v's heads], {list(v.shape[:3])}, not {list(self.g.shape)}")
        require_same_shape(g=self.g, beta=self.beta)
        require_cu_seqlens(self.cu_seqlens, v.shape[0])
        problem = kernels.DeltaProblem(*self.shared_arguments())
        if state is not None and tuple(state.shape) != problem.state_shape:
            meaning = "[sequences, v's heads, key size, value size]"
            raise ValueError(f"initial_state must be {meaning}, {list(problem.state_shape)}, not {list(state.shape)}")
        return problem


def _fault_in(q: Any, k: Any, v: Any) -> str | None:
    if any([len(x.shape) != 4 for x in (q, k, v)]):
        return "q, k and v must be [batch, length, heads, head size]"
    if q.dtype not in UP_TO_FLOAT32 or k.dtype != q.dtype or v.dtype != q.dtype:
        return "q, k and v must share a dtype of bfloat16, float16 or float32"
    if k.shape != q.shape or k.shape[:2] != v.shape[:2]:
        return "k must have q's shape, and v's batch and length"
    if k.shape[2] == 0 or v.shape[2] == 0 or v.shape[2] % k.shape[2]:
        return "v's heads must be a positive multiple of k's"
    if not (0 < k.shape[3] <= kernels.LARGEST_HEAD and 0 < v.shape[3] <= kernels.LARGEST_HEAD):
        return f"a head's size must be from 1 to {kernels.LARGEST_HEAD}"
    return None


class DeltaRule(_Arguments, name="gated_delta_rule", static=["scale"], accumulates=True):
    output_final_state: bool

    public = "tilewright.nn.gated_delta_rule"
    cases = (
        Case("delta rule", **_QWEN, group=1, length=(4096, 131)),
        Case("delta rule, packed", **_QWEN, length=(8192, 131), packed=True, documents=3, has_initial_state=True),
        Case("delta rule, decode", trains=False, **_QWEN, decodes=True, has_initial_state=True),
    )

    def outputs(self) -> list[Output]:
        state_shape = self.problem().state_shape
        return [Output(self.v.shape, self.v.dtype), Output(state_shape, torch.float32)][: 1 + self.output_final_state]

    def plan(self, p: Planner, out: Spec, final_state: Spec | None = None) -> None:
        kernels.forward(p, self.problem(), out, final_state)

    def backward(self, needs: Any, grads: Sequence[Any], saved: list[Tensor]) -> Gradients:
        grad_out = self.v.new_zeros(self.v.shape) if grads[0] is None else grads[0]
        grad_final = grads[1] if self.output_final_state else None
        found = DeltaRuleBackward.call(*self.shared_arguments(), grad_out, grad_final, needs.initial_state)
        return dict(zip(_DIFFERENTIABLE, found))

    def reference(self) -> list[Tensor]:
        problem, wide = kernels.DeltaProblem(*self.shared_arguments()), compute_dtype(self.v.dtype)
        # As in transformers, heads are repeated before they are widened, so each copy's gradient is rounded.
        q, k = [x.repeat_interleave(self.v.shape[2] // x.shape[2], 2).to(wide) for x in (self.q, self.k)]
        if self.normalize_qk:
            q, k = [x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k)]
        tokens = q * problem.query_scale, k, self.v.to(wide), self.g.to(wide), self.beta.to(wide)
        state = q.new_zeros(problem.state_shape) if self.initial_state is None else self.initial_state.to(wide)
        if self.cu_seqlens is None:
            out, state = _recurrence(tokens, state, self.v.dtype)
        else:
            spans = enumerate(pairwise(self.cu_seqlens.tolist()))
            each = [_recurrence([x[:, a:b] for x in tokens], state[n : n + 1], self.v.dtype) for n, (a, b) in spans]
            out, state = torch.cat([out for out, _ in each], 1), torch.cat([state for _, state in each])
        return [out.to(self.v.dtype), state][: 1 + self.output_final_state]

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        draw.limit_dtypes(UP_TO_FLOAT32)
        packed, key_heads = draw.flag("packed", usually=0.4), draw.size("key_heads", 2, least=1)
        batch, heads = 1 if packed else draw.size("batch", 2, least=1), key_heads * draw.size("group", 3, least=1)
        length = 1 if draw.flag("decodes", usually=0.6) else draw.size("length", 255, least=1)
        key, value = draw.pick("head_sizes", ((128, 128), (16, 16), (64, 128), (40, 24), (256, 72)), costly=True)
        # The recurrence diverges if beta times a key's squared length is over 2.
        normalize = draw.pick("normalize_qk", (True, False), costly=True)
        spread = draw.magnitude("keys") if normalize else 0.5 * key**-0.5
        q, k = [draw.view(name, (batch, length, key_heads, key), spread=spread) for name in "qk"]
        v = draw.view("v", (batch, length, heads, value), spread=draw.magnitude("v"))
        gates = batch, length, heads
        g = -F.softplus(draw.view("g", gates, draw.wide("g"))) * draw.pick("decay", (0.1, 0, 0.005, 2, 30))
        cu_seqlens = sample_cu_seqlens(draw, length) if packed else None
        sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
        state = draw.maybe("initial_state", sequences, heads, key, value, dtype=torch.float32)
        options = (
            draw.pick("scale", (None, 0.25)),
            normalize,
            draw.pick("output_final_state", (True, False), costly=True),
        )
        return cls(q, k, v, g, draw.view("beta", gates).sigmoid(), state, cu_seqlens, *options)


def _recurrence(tokens: Sequence[Tensor], state: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Only bfloat16 rounds the state and the other operands of a product, as the chunked kernels do."""

    def rounded(x: Tensor) -> Tensor:
        return x.to(dtype).to(x.dtype) if dtype is torch.bfloat16 else x

    results, state = [tokens[2][:, :0]], rounded(state)
    for q, k, v, g, beta in zip(*[x.unbind(1) for x in tokens]):
        state = rounded(state * g.exp()[..., None, None])
        error = rounded(v - (rounded(k)[..., None] * state).sum(-2))
        state = rounded(state + rounded(k)[..., None] * rounded(error * beta[..., None])[..., None, :])
        results.append((rounded(q)[..., None] * state).sum(-2)[:, None])
    return torch.cat(results, 1), state


class DeltaRuleBackward(_Arguments, name="gated_delta_rule_backward", static=["scale"]):
    """Returns the gradients of q, k, v, g and beta, and then that of the initial state if it `needs_state`."""

    grad: TensorLike
    grad_final_state: TensorLike | None
    needs_state: bool

    def outputs(self) -> list[Output]:
        return [Output(x.shape, x.dtype) for x in self.shared_arguments()[: 5 + self.needs_state]]

    def plan(self, p: Planner, *grads: Spec) -> None:
        problem = self.problem()
        require_same_shape(v=self.v, grad=self.grad)
        if self.grad_final_state and self.grad_final_state.shape != problem.state_shape:
            raise ValueError(f"the final state is {list(problem.state_shape)}, not {list(self.grad_final_state.shape)}")
        ends = kernels.Ends(grads[5] if self.needs_state else None, self.grad_final_state)
        kernels.backward(p, problem, self.grad, ends, grads[:5])
