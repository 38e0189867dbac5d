"""Recognises a function that applies a rotary embedding, and runs it as one kernel."""

from __future__ import annotations

from itertools import product
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from tilewright.models.patch.probing.probe import ARITHMETIC, Mismatch, Probe, agree, first
from tilewright.models.patch.probing.recognizer import Recognizer
from tilewright.models.patch.serving import unserved
from tilewright.operators.rope import Layout, Rotate, rotate
from tilewright.runtime.decisions import remembered
from tilewright.runtime.module_calls import note_fused, note_stock

_SIZES = {"b": 2, "h": 3, "s": 5, "1": 1}  # batch, heads and sequence
_HEAD_DIM = 16
# The leading dimensions of q and k, and for each, those that the angles may have.
_ORDERS = {"bhs": ("bs", "s", "b1s"), "bsh": ("bs", "s", "bs1"), "sh": ("s", "s1")}


class Rotary(NamedTuple):
    order: str
    angle_order: str
    layout: Layout
    angles: str  # one for each "feature" or each "pair", or for each pair in the "first half" of a feature's width
    is_complex: bool  # the angles are one complex tensor
    is_partial: bool = False  # narrower angles turn only the leading features
    keep_dtype: bool = False

    def apply(self, kernel: Any, tensors: tuple[Any, ...]) -> Any:
        """Returns the results, or why these tensors do not fit."""
        if self.is_complex:
            if type(tensors[-1]) is not Tensor or tensors[-1].dtype is not torch.complex64:
                return "its angles are not complex64"
            tensors = *tensors[:-1], tensors[-1].real, tensors[-1].imag
        if isinstance(fit := _fit(self, *tensors), str):
            return fit
        (width, rotary_dim, keep_dtype), (*heads, cos, sin) = fit, tensors
        if self.order != "bhs":
            heads = [(x[None] if self.order == "sh" else x).transpose(1, 2) for x in heads]
        if self.angle_order != "bs":
            cos, sin = self._by_position(cos), self._by_position(sin)
        q, k = heads[0], heads[1] if len(heads) > 1 else None
        if self.angles == "first half":
            cos, sin = cos[..., : width // 2], sin[..., : width // 2]
        try:
            results = kernel(q, k, cos, sin, layout=self.layout, rotary_dim=rotary_dim, keep_dtype=keep_dtype)
        except ValueError:
            return "its angles broadcast in a way that ours do not"
        results = results[: len(heads)]
        if self.order != "bhs":
            results = [x.transpose(1, 2).squeeze(0) if self.order == "sh" else x.transpose(1, 2) for x in results]
        return results[0] if k is None else tuple(results)

    def _by_position(self, angles: Tensor) -> Tensor:
        angles = angles.squeeze(self.angle_order.index("1")) if "1" in self.angle_order else angles
        return angles if "b" in self.angle_order else angles[None]


@remembered
def _fit(form: Rotary, *tensors: Any) -> tuple[int, int | None, bool] | str:
    """How many features turn, `rotary_dim` and `keep_dtype`, or why the tensors do not fit."""
    if reason := unserved(*tensors):
        return reason
    *heads, cos, sin = tensors
    if cos.requires_grad or sin.requires_grad:
        return "its angles need a gradient"
    width = cos.size(-1) * (1 + (form.angles == "pair"))
    is_whole = width == heads[0].size(-1)
    if cos.shape != sin.shape or heads[0].ndim != heads[-1].ndim or not (is_whole or form.is_partial):
        return "its probe did not match for these shapes"
    return width, None if is_whole else width, form.keep_dtype and cos.dtype is not heads[0].dtype


def _reference(*tensors: Any, **options: Any) -> Any:
    return Rotate(*tensors, **options).reference()


def _inputs(probe: Probe, form: Rotary, width: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """The angles are no cosines and sines, so only the same formula gives the same results."""
    count = probe.function.__code__.co_argcount - (1 if form.is_complex else 2)
    heads = [probe.random(*[_SIZES[x] for x in form.order], _HEAD_DIM).to(dtype) for _ in range(count)]
    shape = *[_SIZES[x] for x in form.angle_order], width // 2 if form.angles == "pair" else width
    cos, sin = probe.random(*shape), probe.random(*shape)
    return [*heads, torch.complex(cos, sin)] if form.is_complex else [*heads, cos, sin]


def _matches(probe: Probe, form: Rotary, inputs: list[Tensor]) -> bool:
    return probe.matches(lambda *tensors: form.apply(_reference, tensors), *inputs)


def _find_forms(probe: Probe) -> dict[tuple[int, int], Rotary]:
    """By the ranks of the heads and of the angles. A function that broadcasts takes several."""
    probe.operators = ARITHMETIC | {"view_as_complex", "view_as_real"}
    count = probe.function.__code__.co_argcount
    kinds = [(angles, False) for angles in ("feature", "pair", "first half") if count > 2]
    kinds += [("pair", True)] * (count < 4)
    candidates = (
        Rotary(order, angle_order, layout, *kind)
        for order, angle_orders in _ORDERS.items()
        for angle_order, kind, layout in product(angle_orders, kinds, get_args(Layout))
    )
    form = first(candidates, lambda x: _matches(probe, x, _inputs(probe, x, _HEAD_DIM)), "a rotary embedding")
    inputs = _inputs(probe, form, _HEAD_DIM)
    heads = inputs[: -1 if form.is_complex else -2]
    probe.require_same_gradients(lambda: probe.run(*inputs), lambda: form.apply(_reference, (*inputs,)), heads)

    partial = form._replace(is_partial=True)
    form = partial if _matches(probe, partial, _inputs(probe, form, _HEAD_DIM // 4)) else form
    narrow = _inputs(probe, form, _HEAD_DIM, torch.bfloat16)
    result = probe.run(*narrow)
    roundings = [form._replace(keep_dtype=keeps) for keeps in (False, True)]
    form = first(roundings, lambda x: agree(result, x.apply(_reference, (*narrow,))), "a rotary embedding")
    if not form.is_complex and not _matches(probe, form, [x.bfloat16() for x in narrow]):
        raise Mismatch("it changes the dtype of its input")
    forms = [form._replace(order=order, angle_order=x) for order in {form.order, "sh"} for x in _ORDERS[order]]
    matching = [x for x in forms if _matches(probe, x, _inputs(probe, x, _HEAD_DIM))]
    return {(len(x.order) + 1, len(x.angle_order) + 1): x for x in matching}


ROTARIES = Recognizer(_find_forms)


def rotary(function: Any, *tensors: Any) -> Any:
    result: Any = ROTARIES.form(function)
    if not isinstance(result, str):
        form = result.get((getattr(tensors[0], "ndim", None), getattr(tensors[-1], "ndim", None)))
        result = form.apply(rotate, tensors) if form else "its probe did not match for these shapes"
    if isinstance(result, str):
        note_stock("rotary embedding", result)
        return function(*tensors)
    note_fused()
    return result
