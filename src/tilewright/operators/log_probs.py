"""`tilewright.nn.token_log_probs`: each token's log-probability and entropy, without all the logits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core import Planner, Spec, cdiv
from tilewright.core.dtypes import compute_dtype
from tilewright.core.layout import is_contiguous
from tilewright.core.spec import ALIGNMENT
from tilewright.kernels import log_probs as kernels
from tilewright.kernels.log_probs import Summary, SummaryGrads, Transform
from tilewright.operators.checks import any_requires_grad, autocast, in_places, require_floats
from tilewright.operators.define import Case, Declaration, Gradients, Output, Sampler, SymInt, TensorLike, Written
from tilewright.operators.derivatives import reference_gradients
from tilewright.operators.head_inputs import check_tensors, checked_cap, rows_of
from tilewright.operators.logit_chunks import over_chunks

_LEAST_TEMPERATURE, _MOST_TEMPERATURE = 1e-30, 1e30


def token_log_probs(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    entropy: bool = False,
    ignore_index: int = -100,
    skip_ignored: bool = False,
    softcap: float | None = None,
    logit_scale: float | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute `log_softmax(linear(x, weight, bias).float() / temperature)` at each target, a chunk at a time.

    The result is float32, in the target's shape, and is 0 at an ignored target. The arguments that are not listed here
    are those of `linear_cross_entropy`.

    The backward computes the logits again, so a step takes four products. With a frozen weight and bias it takes two,
    except in float16 or with a gradient of the entropy.

    Args:
        temperature: Divides the logits, after `logit_scale` and `softcap`.
        entropy: Return `(log_probs, entropy)`. Both have gradients.
    """
    summary = summarize(x, weight, target, bias, temperature, softcap, logit_scale, ignore_index, skip_ignored)
    return (summary[0], summary[1]) if entropy else summary[0]


def summarize(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    temperature: float,
    softcap: float | None,
    logit_scale: float | None,
    ignore_index: int = -100,
    skip_ignored: bool = False,
) -> tuple[Tensor, ...]:
    """The fields of a Summary."""
    check_tensors(x, weight, target, bias)
    cap = checked_cap(softcap, logit_scale, ignore_index)
    if not isinstance(temperature, int | float) or not _LEAST_TEMPERATURE <= temperature <= _MOST_TEMPERATURE:
        raise ValueError(f"temperature must be a positive, finite number, not {temperature!r}")
    rows = rows_of(x, target, ignore_index, skip_ignored)
    # With a frozen head, each token's gradient is a multiple of one vector, which the forward can form.
    keeps_slopes = torch.is_grad_enabled() and x.requires_grad and not any_requires_grad(weight, bias)
    tensors = autocast(rows.x), autocast(weight), autocast(bias), rows.target
    keeps_slopes = keeps_slopes and tensors[0].dtype is not torch.float16  # its range needs the loss's scale
    results = LogProbs.call(*tensors, ignore_index, *transform_of(temperature, cap, logit_scale), keeps_slopes)
    return tuple([rows.scattered(values) for values in results[: len(Summary._fields)]])


def transform_of(temperature: float, cap: float | None, logit_scale: float | None) -> Transform:
    scale = 1.0 if logit_scale is None else logit_scale
    return Transform(scale / temperature, None) if cap is None else Transform(cap / temperature, scale / cap)


class _Head(Declaration):
    x: TensorLike
    weight: TensorLike
    bias: TensorLike | None
    target: TensorLike
    ignored: SymInt
    scale: float  # these two are a Transform
    before_cap: float | None

    def _visit_chunks(self, incoming: SummaryGrads, wanted: Sequence[bool]) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the fields of a Summary, and the wanted gradients."""
        classes, vector, parts = len(self.weight), ALIGNMENT // self.x.itemsize, []

        def visit(logits: Tensor, rows: slice) -> None:
            given = [None if x is None else x[rows].contiguous() for x in incoming]
            options = self.ignored, self.scale, self.before_cap
            parts.append(Summarize.call(logits, classes, self.target[rows], *options, *given))

        gradients = over_chunks(visit, self.x, self.weight, self.bias, wanted, width=cdiv(classes, vector) * vector)
        return list(parts[0]) if len(parts) == 1 else list(map(torch.cat, zip(*parts))), gradients


class LogProbs(_Head, name="log_probs"):
    """Returns the fields of a Summary, and then if asked the gradient of each token's log-probability for its x."""

    keeps_slopes: bool

    public = "tilewright.nn.token_log_probs"
    cases = (
        Case("log-probabilities", tokens=(8, 37), width=(64, 72), classes=(2**17, 4099)),
        Case("log-probabilities, capped", tokens=(8, 37), width=(64, 72), classes=(50257, 131), before_cap=0.5),
    )

    def outputs(self) -> list[Output]:
        slopes = [Output(self.x.shape, self.x.dtype)] if self.keeps_slopes else []
        return _summary_outputs(self.target, self.x.dtype) + slopes

    def run(self) -> list[Tensor]:
        ones = self.x.new_ones(self.target.shape, dtype=compute_dtype(self.x.dtype)) if self.keeps_slopes else None
        summary, slopes = self._visit_chunks(SummaryGrads(ones, None), [self.keeps_slopes, False, False])
        return summary + slopes

    def differentiable_results(self) -> int:
        return len(SummaryGrads._fields)

    def save(self, *results: Tensor) -> Sequence[Tensor]:
        return results[len(Summary._fields) :]

    def backward(self, needs: Any, grads: Sequence[Any], saved: list[Tensor]) -> Gradients:
        incoming, wanted = SummaryGrads(*grads[:2]), [needs.x, needs.weight, needs.bias]
        if saved and incoming.entropy is None and not any(wanted[1:]):
            return {"x": (saved[0] * incoming.log_prob[:, None]).to(self.x.dtype)}
        shared = self.call.arguments_of(self)[:-1]
        return dict(zip(("x", "weight", "bias"), in_places(LogProbsBackward.call(*shared, *incoming, wanted), wanted)))

    def reference(self) -> list[Tensor]:
        logits = F.linear(self.x, self.weight, self.bias)
        return plain_summary(logits, self.target, self.ignored, Transform(self.scale, self.before_cap))[:2]

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        tokens, classes, width = draw.size("tokens"), draw.size("classes", least=1), draw.side("width")
        x, weight = draw.view("x", (tokens, width), spread=draw.magnitude("x")), draw.weights("weight", classes, width)
        bias, target = draw.maybe("bias", classes), draw.indices("target", (tokens,), 0, classes, narrow=False)
        transform = draw.pick("scale", (1.0, 1.7, 0.0625)), draw.pick("before_cap", (None, 0.5), costly=True)
        return cls(x, weight, bias, target, draw.pick("ignored", (-100, 0)), *transform, False)


class LogProbsBackward(_Head, name="log_probs_backward"):
    """Computes the logits again, and returns the `wanted` gradients of x, weight and bias."""

    grad_log_prob: TensorLike | None
    grad_entropy: TensorLike | None
    wanted: list[bool]

    def outputs(self) -> list[Output]:
        tensors: list[Any] = [x for x, asked in zip((self.x, self.weight, self.bias), self.wanted) if asked]
        return [Output(x.shape, x.dtype) for x in tensors]

    def run(self) -> list[Tensor]:
        return self._visit_chunks(SummaryGrads(self.grad_log_prob, self.grad_entropy), self.wanted)[1]


class Summarize(Declaration, name="summarize_logits"):
    """Returns the fields of a Summary. Given the gradient of either of the first two, the logits become theirs."""

    logits: Written
    classes: SymInt  # any later columns are padding
    target: TensorLike
    ignored: int
    scale: float
    before_cap: float | None
    grad_log_prob: TensorLike | None
    grad_entropy: TensorLike | None

    def outputs(self) -> tuple[Output, Output, Output, Output, Output]:
        require_floats(logits=self.logits)
        tokens, width = self.logits.shape
        if any([x is not None and x.shape != (tokens,) for x in (self.target, *self._incoming())]):
            raise ValueError(f"the targets and gradients must be one for each of {tokens} rows")
        if not 0 < self.classes <= width:
            raise ValueError(f"there must be 1 to {width} classes, not {self.classes}")
        return tuple(_summary_outputs(self.target, self.logits.dtype))  # type: ignore[return-value]

    def _incoming(self) -> SummaryGrads:
        return SummaryGrads(self.grad_log_prob, self.grad_entropy)

    def plan(self, p: Planner, *summary: Spec) -> None:
        if not all([is_contiguous(x) for x in (self.logits, *self._incoming()) if x and x.numel]):
            raise ValueError("the logits and the gradients must be contiguous")
        transform = Transform(self.scale, self.before_cap)
        incoming = SummaryGrads(*[x and x._replace(aligned=False) for x in self._incoming()])
        kernels.launch(p, Summary(*summary), self.logits, self.classes, self.target, self.ignored, transform, incoming)

    def reference(self) -> list[Tensor]:
        def summary(logits: Tensor) -> list[Tensor]:
            transform = Transform(self.scale, self.before_cap)
            return plain_summary(logits[:, : self.classes], self.target, self.ignored, transform)

        results = summary(self.logits)
        if any([x is not None for x in self._incoming()]):
            self.logits[:] = reference_gradients(summary, [self.logits], self._incoming())[0]
        return results[:-1]  # rounding can decide the argmax


def _summary_outputs(target: Any, dtype: torch.dtype) -> list[Output]:
    return [*[Output(target.shape, compute_dtype(dtype))] * 4, Output(target.shape, torch.bool)]


def plain_summary(logits: Tensor, target: Tensor, ignored: int, transform: Transform) -> list[Tensor]:
    logits, counts = logits.to(compute_dtype(logits.dtype)), target != ignored
    logits = transform.scale * (logits if transform.before_cap is None else (logits * transform.before_cap).tanh())
    log_probs, top = logits.log_softmax(1), logits.argmax(1, keepdim=True)
    margins = logits - logits.gather(1, top)
    log_sum = margins.exp().scatter(1, top, 0).sum(1).log1p()  # precise near certainty, where log_softmax gives 0
    results = [
        margins.gather(1, target.where(counts, 0)[:, None])[:, 0] - log_sum,
        -(log_probs.exp() * log_probs.clamp(min=kernels.NO_WEIGHT.value)).sum(1),
        logits.mean(1),
        (2 * log_probs).logsumexp(1),
    ]
    return [*[x.where(counts, 0) for x in results], counts & (top[:, 0] == target)]
