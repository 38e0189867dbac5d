"""Recognises RMSNorm and LayerNorm in any spelling, and runs them fused, alone or with the sum before them."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from itertools import permutations, product
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor, nn

from tilewright.compat import is_any_autocast_enabled, is_transformed
from tilewright.models.patch.installation import bare_forward
from tilewright.models.patch.probing.probe import ARITHMETIC, DTYPES, Mismatch, Probe, agree, first
from tilewright.models.patch.probing.recognizer import Recognizer
from tilewright.models.patch.serving import fused_forward, parameter, unserved
from tilewright.operators.layer_norm import LayerNorm, add_layer_norm, layer_norm
from tilewright.operators.rms_norm import Cast, RmsNorm, rms_norm
from tilewright.runtime.decisions import remembered
from tilewright.runtime.module_calls import note_fused, note_stock, verifying

# Under autocast PyTorch runs these in float32, and so returns that.
_WIDENED = frozenset({"pow", "rsqrt", "reciprocal", "sum", "norm", "linalg_vector_norm", "layer_norm", "rms_norm"})
OPERATORS = ARITHMETIC | _WIDENED | {"square", "sqrt", "mean", "var", "var_mean"}
_RANKS = (1, 2, 3, 4, 5)


class Norm(NamedTuple):
    is_centred: bool
    weight: str | None  # the names of its tensors
    bias: str | None
    eps: float
    offset: float  # added to the weight
    casts: Any = None  # by the dtypes of the input and of the weight, for each pair that the probe matched
    ranks: tuple[int, ...] = ()
    width: int | None = None  # if it takes only one
    heeds_autocast: bool = False
    is_contiguous: bool = False  # whatever the input's layout

    def reference(self, module: Any, x: Tensor, cast: str = "before_weight") -> Tensor:
        weight, bias = self.tensors(module)
        if self.is_centred:
            return LayerNorm(x, weight + self.offset if self.offset else weight, bias, None, self.eps).reference()[0]
        return RmsNorm(x, weight, None, self.eps, self.offset, cast).reference()[0]

    def tensors(self, module: Any) -> tuple[Any, Any]:
        return self.weight and parameter(module, self.weight), self.bias and parameter(module, self.bias)


def probe_rows(probe: Probe) -> Tensor:
    """The small rows expose an epsilon, and the large ones a square that overflows float16."""
    settings, shapes = probe.dependencies.settings, [getattr(probe.twin, x).shape for x in probe.dependencies.tensors]
    shape = shapes[0] if shapes else settings.get("normalized_shape", (48,))
    if len(shapes) > 2 or any([x != shape for x in shapes]) or len(shape := torch.empty(shape).shape) != 1:
        raise Mismatch("its weights are not those of a norm over the last dimension")
    return (probe.random(12, *shape) + 0.5) * 8.0 ** torch.arange(-8, 4, dtype=torch.float32)[:, None]


def epsilons(probe: Probe) -> list[float]:
    return [*[float(x) for x in probe.dependencies.numbers() if 0 <= x <= 1], torch.finfo(torch.float32).eps]


def dtype_pairs(probe: Probe) -> Iterator[tuple[torch.dtype, torch.dtype | None]]:
    """The dtypes of an input and of the weights. While each pair is in use, the twin's weights have the second."""
    weights = {name: getattr(probe.twin, name) for name in probe.dependencies.tensors}
    for weight_dtype in reversed(DTYPES):  # float32 is last, so the twin ends as it began
        for name, weight in weights.items():
            probe.set_attribute(name, weight.to(weight_dtype))
        for dtype in DTYPES if weight_dtype is torch.float32 else (weight_dtype, torch.float32):
            yield dtype, weight_dtype if weights else None


def _find_form(probe: Probe) -> Norm:
    probe.operators, twin = OPERATORS, probe.twin
    result = probe.run(x := probe_rows(probe))
    form = first(_candidates(probe), lambda form: agree(result, form.reference(twin, x)), "a norm")
    weights = [getattr(twin, name) for name in probe.dependencies.tensors]
    probe.require_same_gradients(lambda: probe.run(x), lambda: form.reference(twin, x), [x, *weights])

    def reference(x: Tensor) -> Tensor:
        return form.reference(twin, x)

    ranks = [rank for rank in _RANKS if probe.matches(reference, _of_rank(x, rank))]
    casts, heeds_autocast = {}, False
    for dtypes in dtype_pairs(probe):
        if cast := _closest_cast(probe, form, x.to(dtypes[0])):
            casts[dtypes] = cast
            heeds_autocast |= any([name in _WIDENED and dtype is not torch.float32 for name, dtype in probe.calls])
    is_contiguous = probe.run(x.mT.contiguous().mT).is_contiguous()
    width = x.size(-1) if weights or "normalized_shape" in probe.dependencies.settings else None
    return form._replace(
        casts=casts, ranks=tuple(ranks), width=width, heeds_autocast=heeds_autocast, is_contiguous=is_contiguous
    )


def _candidates(probe: Probe) -> Iterator[Norm]:
    tensors = probe.dependencies.tensors
    for names, eps, is_centred in product(permutations(tensors), epsilons(probe), (False, True)):
        weight, bias = (*names, None, None)[:2]
        if is_centred or bias is None:
            yield from [Norm(is_centred, weight, bias, eps, offset) for offset in (0.0, 1.0)[: 1 + bool(weight)]]


def _of_rank(x: Tensor, rank: int) -> Tensor:
    return x[8] if rank == 1 else x.view(*(2, 3, 1)[: rank - 2], -1, x.size(-1))


def _closest_cast(probe: Probe, form: Norm, x: Tensor) -> str | None:
    try:
        result = probe.run(x)
    except RuntimeError:  # it does not take this mix of dtypes
        return None
    references = {cast: form.reference(probe.twin, x, cast) for cast in get_args(Cast)}
    equal = {cast: int((result == y).sum()) for cast, y in references.items() if agree(result, y)}
    return max(equal, key=equal.__getitem__, default=None)


NORMS = Recognizer(_find_form)


def learn_norm(module: nn.Module) -> Norm | str:
    if module._modules or any([x.ndim > 1 for x in module.parameters()]) or not takes_tensors(module, 1):
        return "it is not a norm over the last dimension"
    return NORMS.learn(type(module).forward, module)


def takes_tensors(module: nn.Module, count: int) -> bool:
    try:
        inspect.signature(type(module).forward).bind(module, *[None] * count)
    except (TypeError, ValueError):
        return False
    return True


def is_fused_norm(module: Any) -> bool:
    return getattr(getattr(module, "forward", None), "fused", None) is norm


def call_norm(module: Any, x: Any) -> Any:
    """`module(x)`, without the wrappers around its forward where they would do nothing."""
    forward = bare_forward(module)
    if forward is None or forward.fused is not norm or verifying.verification or is_transformed():
        return module(x)
    if isinstance(result := _fused(module, x), str):
        return module(x)
    forward.counts[None] += 1
    return result


def add_norm(module: Any, a: Any, b: Any, returns_sum: bool) -> Any:
    """`module(a + b)`, and then the sum if it is wanted."""
    if (forward := bare_forward(module)) is None or forward.fused is not norm:
        result: Any = "the norm has a hook or is not patched"
    elif type(a) is not Tensor or type(b) is not Tensor or a.ndim != b.ndim:
        result = "the terms are not tensors of one rank"
    elif not isinstance(result := _fused(module, *_broadcast(a, b), returns_sum), str):
        forward.counts[None] += 1
        note_fused()
        return result
    note_stock("residual and norm", result)
    summed = a + b
    return (module(summed), summed) if returns_sum else module(summed)


def _broadcast(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return (a, b) if a.shape == b.shape else torch.broadcast_tensors(a, b)


@remembered
def _cast_for(form: Norm, x: Any, residual: Any, weight: Any, bias: Any) -> tuple[str | None, Any]:
    """Returns why the stock code must run, if it must, and when the norm rounds."""
    if reason := unserved(x, residual, weight, bias):
        return reason, None
    dtype = x.dtype if residual is None or residual.dtype is x.dtype else torch.promote_types(x.dtype, residual.dtype)
    cast = form.casts.get((dtype, None if weight is None else weight.dtype))
    if cast is None or x.ndim not in form.ranks or (form.width is not None and form.width != x.size(-1)):
        return "its probe did not match for these dtypes or this shape", None
    is_widened = form.heeds_autocast and dtype is not torch.float32 and is_any_autocast_enabled()
    return "autocast widens its result" if is_widened else None, cast


def _fused(module: Any, x: Any, residual: Any = None, returns_sum: bool = False) -> Any:
    """Returns the results, or why the stock code must run."""
    form = NORMS.form(type(module).forward, module)
    if isinstance(form, str):
        return form
    weight, bias = form.tensors(module)
    obstacle, cast = _cast_for(form, x, residual, weight, bias)
    if obstacle:
        return obstacle
    if form.is_contiguous and not x.is_contiguous():
        if returns_sum:  # which keeps the layout of its terms
            return _fused(module, summed := x + residual), summed
        x = x.contiguous()
    if not form.is_centred:
        result = rms_norm(x, weight, form.eps, residual=residual, offset=form.offset, cast=cast)
        return result if residual is None or returns_sum else result[0]
    weight = weight + form.offset if form.offset else weight
    if residual is None or returns_sum:
        return layer_norm(x, weight, bias, form.eps, residual=residual)
    return add_layer_norm(x, residual, weight, bias, form.eps)


norm = fused_forward("norm", _fused, 1)
