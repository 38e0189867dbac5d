"""Recognises the attention functions of transformers' interface, and runs ours in their place or in SDPA's."""

from __future__ import annotations

import copy
import inspect
import sys
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.compat import builtin_sdpa
from tilewright.models.patch.lazy import lazy
from tilewright.models.patch.masks import LazyMask, Visibility
from tilewright.models.patch.probing.probe import ARITHMETIC, Mismatch, Probe, agree, in_dtype
from tilewright.models.patch.probing.recognizer import CHANGED, Recognizer
from tilewright.models.patch.serving import UNMEASURED, only_capture, reason_in, unserved, uses_our_products
from tilewright.operators.attention import attention
from tilewright.operators.plain_attention import plain_attention
from tilewright.runtime.module_calls import note_fused, note_stock, verifying

_OPERATORS = ARITHMETIC | {
    "matmul",
    "bmm",
    "einsum",
    "tanh",
    "softmax",
    "max",
    "dropout",
    "scaled_dot_product_attention",
}
_UNDERSTOOD = {"dropout", "scaling", "is_causal", "softcap", "attention_mask"}
PAGED = "tilewright_paged"  # a keyword of the model's forward, by which continuous batching takes its attention


class AttentionFunction(NamedTuple):
    is_sdpa: bool  # it returns no weights, and with no mask it is causal if the call or the module says so
    sinks: str | None  # the name of the module's tensor
    keywords: frozenset[str]  # others that it may read, which must be absent, None or False
    takes_bool_mask: bool = True
    has_default_scale: bool = True
    takes_softcap: bool = True
    ignores_softcap: bool = False
    takes_dropout: bool = False  # it passes the rate to SDPA, whose kernels each draw a mask of their own

    def options(self, module: Any, q: Tensor, mask: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Those of `tilewright.nn.attention`, except that `causal` aligns the first query with the first key."""
        causal = False
        if self.is_sdpa and mask is None and q.shape[2] > 1:
            causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
        softcap = None if self.ignores_softcap else kwargs.get("softcap")
        sinks = self.sinks and getattr(module, self.sinks)
        return {"causal": bool(causal), "sinks": sinks, "scale": kwargs.get("scaling"), "softcap": softcap}

    def obstacle(self, mask: Any, kwargs: dict[str, Any]) -> str | None:
        if kwargs.get("dropout") and not self.takes_dropout:
            return "it has dropout, and is not sdpa"
        if kwargs.get("output_attentions"):
            return "its weights were asked for"
        for name, value in kwargs.items():
            if value is not None and value is not False and name in self.keywords:
                return f"it was given `{name}`"
        if not (self.has_default_scale or kwargs.get("scaling") is not None):
            return "it was given no `scaling`"
        if not (self.takes_softcap or kwargs.get("softcap") is None):
            return "it was given `softcap`"
        is_bool = isinstance(mask, Tensor) and mask.dtype is torch.bool
        return "it adds a bool mask to its scores" if is_bool and not self.takes_bool_mask else None


def _find_form(probe: Probe) -> AttentionFunction:
    probe.operators, probe.size_limit = _OPERATORS, 1
    dependencies, twin = probe.dependencies, probe.twin
    sinks = next(iter(dependencies.tensors), None)
    if dependencies.tensors[1:]:
        raise Mismatch("it has weights of its own")
    group = dependencies.settings.get("num_key_value_groups", 1)
    heads = getattr(twin, sinks).size(0) if sinks else 2 * group

    def inputs(queries: int = 5, keys: int = 7, mask: str | None = "bias") -> list[Any]:
        q, k, v = [probe.random(2, *sizes, 8) for sizes in [(heads, queries), *[(heads // group, keys)] * 2]]
        bias = probe.random(2, 1, queries, keys)
        return [4 * q, k, v, {None: None, "bias": bias, "bool": bias >= bias.mean(-1, keepdim=True)}[mask]]

    def reference(form: AttentionFunction, tensors: list[Any], kwargs: dict[str, Any]) -> Tensor:
        causal, sinks, scale, softcap = form.options(twin, tensors[0], tensors[3], kwargs).values()
        return plain_attention(*tensors, sinks, 0 if causal else None, None, scale, softcap)[0].transpose(1, 2)  # type: ignore[call-arg]

    def matches(form: AttentionFunction, tensors: list[Any], **kwargs: Any) -> bool:
        kwargs = {"dropout": 0.0, "scaling": 0.25} | kwargs
        try:
            result, weights = probe.run(*tensors, **kwargs)
        except (RuntimeError, ValueError, TypeError):
            return False
        shape = (*tensors[0].shape[:3], tensors[1].size(2))
        has_weights = weights is None if form.is_sdpa else weights is not None and weights.shape == shape
        return has_weights and agree(result, reference(form, tensors, kwargs), slack=4)

    names = {*inspect.signature(probe.function).parameters, *[x for x in dependencies.constants if isinstance(x, str)]}
    keywords = frozenset(names - _UNDERSTOOD)
    form = AttentionFunction(probe.run(*inputs(), scaling=0.25)[1] is None, sinks, keywords)
    cases = product([(5, 7), (5, 5), (1, 7)], [None, "bias"], [{}, {"is_causal": False}, {"is_causal": True}])
    if not all([matches(form, inputs(*lengths, mask), **kwargs) for lengths, mask, kwargs in cases]):
        raise Mismatch("its results match none of Tilewright's forms of attention")
    if not matches(form, inputs(), scaling=64.0):
        raise Mismatch("it changes large scores")
    tensors, scaling = inputs(), {"scaling": 0.25}
    leaves = tensors[:3] + ([getattr(twin, sinks)] if sinks else [])
    probe.require_same_gradients(
        lambda: probe.run(*tensors, **scaling)[0], lambda: reference(form, tensors, scaling), leaves
    )
    if sinks:
        probe.set_attribute(sinks, getattr(twin, sinks).bfloat16())
    if not matches(form, in_dtype(inputs(), torch.bfloat16), scaling=0.0625):
        raise Mismatch("it changes the dtype of its input")
    if sinks:
        probe.set_attribute(sinks, getattr(twin, sinks).float())

    probe.dropouts = []
    if form.is_sdpa and matches(form, inputs(), dropout=0.375):
        form = form._replace(takes_dropout=set(probe.dropouts) == {("scaled_dot_product_attention", 0.375)})
    probe.dropouts = None

    ignoring = form._replace(ignores_softcap=True)
    form = ignoring if matches(ignoring, inputs(), softcap=1.5) else form
    return form._replace(
        takes_bool_mask=matches(form, inputs(mask="bool")),
        has_default_scale=matches(form, inputs(), scaling=None),
        takes_softcap=matches(form, inputs(), softcap=1.5),
    )


ATTENTION_FUNCTIONS = Recognizer(_find_form)


def attend(function: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`function(module, q, k, v, mask, ...)`, which gives the result by token, and the weights or None."""
    if PAGED in kwargs:
        return kwargs[PAGED].attend(function, module, args, kwargs)
    result = _attend(function, module, args, kwargs)
    if isinstance(result, str):
        note_stock("attention", result)
        return function(module, *args, **kwargs)
    note_fused()
    return result


def _attend(function: Any, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    form = ATTENTION_FUNCTIONS.form(function, module)
    if isinstance(form, str):
        return "its attention function is not sdpa or eager as they were at the patch" if form is CHANGED else form
    if len(args) not in (3, 4):
        return "it was given positional options"
    (q, k, v), mask = args[:3], args[3] if len(args) == 4 else kwargs.get("attention_mask")
    if reason := form.obstacle(mask, kwargs) or unserved(q, k, v):
        return reason
    if not form.is_sdpa and _weights_are_watched(module):
        return "its weights were asked for, or it has a hook that may read them"
    result = _attention(q, k, v, mask, kwargs.get("dropout") or 0.0, **form.options(module, q, mask, kwargs))
    if isinstance(result, str):
        return result
    result = result.transpose(1, 2).contiguous()
    if form.is_sdpa:
        return result, None

    inputs = (q, k) if form.sinks is None else (q, k, getattr(module, form.sinks))
    if torch.compiler.is_compiling():  # the compiler drops the weights if nothing uses them
        return result, function(module, *args, **kwargs)[1]

    def weights(q: Tensor, k: Tensor, sinks: Tensor | None = None) -> Tensor:
        stand_in = copy.copy(module)
        vars(stand_in).update({form.sinks: sinks} if form.sinks else {})
        return function(stand_in, q, k, *args[2:], **kwargs)[1]

    return result, lazy(weights, inputs, (*q.shape[:3], k.size(2)), result.dtype)


def _weights_are_watched(module: Any) -> bool:
    """Lazy weights have the right values, but the result's gradient does not pass through them."""
    if torch.compiler.is_compiling():
        return False
    capturing = sys.modules.get("transformers.utils.output_capturing")
    if capturing and any(["attentions" in key for key in capturing._active_collector.get() or ()]):
        return True
    return bool(hooks := module._forward_hooks) and not only_capture(hooks)


def sdpa(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`F.scaled_dot_product_attention`, where a module calls it itself."""
    result = _sdpa(*args, **kwargs) if function is builtin_sdpa else CHANGED
    if isinstance(result, str):
        note_stock("attention", result)
        return function(*args, **kwargs)
    note_fused()
    return result


def _sdpa(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | str:
    if reason := unserved(query, key, value):
        return reason
    if is_causal and attn_mask is not None:
        return "it was given both a mask and is_causal"
    if query.ndim != 4 or key.ndim != 4 or not (enable_gqa or query.size(1) == key.size(1)):
        return "its tensors are not [batch, heads, length, size] with equal heads"
    result = _attention(query, key, value, attn_mask, dropout_p, is_causal, None, scale, None)
    return result.contiguous() if not isinstance(result, str) and query.is_contiguous() else result


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout_p: float, causal: bool, sinks: Any, scale: Any, softcap: Any
) -> Tensor | str:
    """Returns the result, or why the stock code must run."""
    if not uses_our_products(q.device):
        return UNMEASURED
    visibility = None
    if type(mask) is LazyMask:
        mask = None if (visibility := mask.visibility_for(q, k)) else mask._values()
    if mask is not None and (type(mask) is not Tensor or (mask.requires_grad and torch.is_grad_enabled())):
        return "its mask needs a gradient, or is not a plain tensor"
    # A bias may need a gradient only when a reentrant checkpoint recomputes it, and both runs must draw one mask.
    if dropout_p and mask is not None and mask.is_floating_point():
        return "it has both dropout and a bias"
    if isinstance(scale, Tensor) or isinstance(softcap, Tensor) or (sinks is not None and unserved(sinks)):
        return "its scale, cap or sinks are not of the usual types"
    queries = q.shape[-2]
    if causal and k.size(-2) != queries:
        if k.size(-2) < queries:
            return "it is causal, with fewer keys than queries"
        k, v = k[..., :queries, :], v[..., :queries, :]  # a static cache is empty past the prompt
    if dropout_p and not torch.compiler.is_compiling():
        verifying.own_draws += 1
    try:
        if visibility:
            return _described_attention(
                q, k, v, visibility, sinks=sinks, scale=scale, softcap=softcap, dropout_p=dropout_p
            )
        return attention(q, k, v, mask, causal=causal, sinks=sinks, scale=scale, softcap=softcap, dropout_p=dropout_p)
    except ValueError as error:
        return reason_in(error)


def _described_attention(q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, **options: Any) -> Tensor:
    (causal, window, padding, cu_seqlens), (batch, _, length, _) = visibility, q.shape
    joins_rows = cu_seqlens is not None and batch > 1
    if joins_rows:  # these are views, since a projection leaves its result token by token
        q, k, v = [x.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for x in (q, k, v)]
    result = attention(q, k, v, padding, causal=causal, window=window, cu_seqlens_q=cu_seqlens, **options)
    return result.squeeze(0).unflatten(1, (batch, length)).transpose(0, 1) if joins_rows else result
