"""`torch.ops.tilewright_exported`: whole functions as operators, for the programs that torch.export saves.

A graph holds our own operators directly. These are for users' formulas, whose lists of numbers torch.export cannot
save, and for the programs that release 0.1.0 saved.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tilewright.compat import below_autograd, tree_leaves
from tilewright.operators.library import register_fake, resolve_lazy_views, tensors_in

_library = torch.library.Library("tilewright_exported", "FRAGMENT")

# Saved programs name these arguments, so none may change.
_VERSION_1 = {
    "attention": "(Tensor q, Tensor k, Tensor v, Tensor? mask=None, *, bool causal=False, SymInt? window=None, "
    "Tensor? sinks=None, float? scale=None) -> Tensor[]",
    "experts": "(Tensor x, Tensor gate_up, Tensor down, Tensor? gate_up_bias, Tensor? down_bias, Tensor weights, "
    "Tensor ids, Tensor? gate_up_scales, Tensor? down_scales, str activation, bool interleaved, bool transposed, "
    "SymInt expected) -> Tensor",
    "geglu": "(Tensor gate, Tensor up, str approximate='none') -> Tensor[]",
    "grouped_matmul": "(Tensor x, Tensor w, Tensor? bias, Tensor? row_scale, Tensor? scales, Tensor ends, "
    "Tensor? tokens, Tensor? slots, Tensor? rows, bool gather, bool scatter, str? activation, bool interleaved, "
    "ScalarType? out_dtype, SymInt expected, str? pins) -> Tensor",
    "linear_cross_entropy": "(Tensor x, Tensor weight, Tensor target, Tensor? bias=None, *, SymInt ignore_index=-100, "
    "float label_smoothing=0.0, float? softcap=None, str reduction='mean', SymInt? num_items=None, "
    "Tensor? num_items_tensor=None) -> Tensor[]",
    "matmul": "(Tensor x, Tensor w, Tensor? bias, Tensor? x_scale, Tensor? w_scale, Scalar? scale, str? activation, "
    "bool interleaved, ScalarType? out_dtype, str? pins) -> Tensor",
    "rms_norm": "(Tensor x, Tensor weight, float eps=1e-06, *, Tensor? residual=None, float offset=0.0, "
    "str cast='before_weight') -> Tensor[]",
    "rope": "(Tensor q, Tensor k, Tensor cos, Tensor sin) -> Tensor[]",
    "route": "(Tensor logits, SymInt k, *, str scores='softmax', bool renormalize=True, ScalarType? out_dtype=None) "
    "-> Tensor[]",
    "swiglu": "(Tensor gate, Tensor up) -> Tensor[]",
}


def exported(name: str, schema: str, function: Callable[..., Any]) -> Any:
    """The operator that runs `function`, which has its own gradient."""
    _library.define(name + schema)
    overload = getattr(torch.ops.tilewright_exported, name).default

    def above_autograd(*args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and any([x.requires_grad for x in tensors_in([*args, *kwargs.values()])]):
            return function(*args, **kwargs)
        with below_autograd():  # so that `run_decompositions` leaves it whole
            return overload(*args, **kwargs)

    resolve_lazy_views(_library, name)
    _library.impl(name, above_autograd, "Autograd")
    _library.impl(name, function, "CompositeExplicitAutograd")
    register_fake(_library, overload, function)
    return overload


def serve_version_1(name: str, function: Callable[..., Any]) -> None:
    """`function` takes the arguments in _VERSION_1. Where that returns one tensor, it is the first result."""

    def call(*args: Any, **kwargs: Any) -> Any:
        results = tree_leaves(function(*args, **{key.removesuffix("_tensor"): x for key, x in kwargs.items()}))
        return results if _VERSION_1[name].endswith("[]") else results[0]

    exported(name, _VERSION_1[name], call)
