"""Recognises the statements that turn a router's logits into experts and weights, and runs them as one kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.models.patch.probing.probe import ARITHMETIC, DTYPES, Mismatch, Probe, agree
from tilewright.models.patch.probing.recognizer import Recognizer
from tilewright.models.patch.serving import unserved, writes_to
from tilewright.operators.checks import as_dtype
from tilewright.operators.moe.route import Route
from tilewright.runtime.module_calls import note_fused, note_stock

_OPERATORS = ARITHMETIC | {
    *("softmax", "sigmoid", "topk", "max", "sum", "gather", "scatter"),
    *("masked_fill", "zeros_like", "full_like", "bool", "invert"),
}
_ROLES = ("ids", "weights", "logits", "scores", "dense weights")
_ANY_EXPERTS = 192  # for code that takes any number. Many numbers of groups divide it
_CHOICE = "_tilewright_choice"


class Router(NamedTuple):
    k: int
    scores: str
    renormalize: bool
    bias: str | None  # the name of the selection bias, if that is the module's and not an argument
    groups: tuple[int, int | None, bool]  # how many there are, how many are kept, and whether they rank by their best
    scale: float | None
    roles: tuple[str, ...] = ()  # of the results
    dtypes: Any = None  # the results', by the logits'
    experts: int | None = None  # if the code takes only this many

    def call(self, logits: Tensor, bias: Tensor | None, dtype: torch.dtype | None = None) -> tuple[Any, ...]:
        bias = None if bias is None else bias.detach()
        return logits, self.k, self.scores, self.renormalize, dtype, bias, *self.groups, self.scale

    def result(self, role: str, logits: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        if role == "scores":
            return logits.softmax(-1, dtype=torch.float32) if self.scores == "softmax" else logits.float().sigmoid()
        if role == "dense weights":
            return weights.new_zeros(logits.shape).scatter(-1, ids, weights)
        return ids if role == "ids" else weights if role == "weights" else logits


class _Trial:
    """The statements at one number of experts."""

    def __init__(self, probe: Probe, experts: int) -> None:
        self.probe, self.name = probe, next(iter(probe.dependencies.tensors), None)
        self.takes_bias = probe.function.__code__.co_argcount == 3
        values = torch.randn(65, experts, generator=probe.generator, dtype=torch.float32)  # with no ties
        self.bias, self.logits = values[0] / 4 if self.name or self.takes_bias else None, 2 * values[1:]

    def stock(self, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        if self.name:
            self.probe.set_attribute(self.name, self.bias)
        return _in_order(self.probe.run(self.logits.to(dtype), *[self.bias] * self.takes_bias))

    def ours(self, form: Router, roles: Sequence[str]) -> list[Tensor]:
        weights, ids = _in_order(Route(*form.call(self.logits, self.bias)).reference())
        return [form.result(role, self.logits, weights, ids) for role in roles]


def _find_form(probe: Probe) -> Router:
    probe.operators, numbers, tensors = _OPERATORS, probe.dependencies.numbers(), probe.dependencies.tensors
    if len(tensors) + probe.function.__code__.co_argcount > 3:
        raise Mismatch("it has more tensors than a selection bias")
    counts = [x for x in numbers if type(x) is int and 1 < x <= 1024]
    for experts in [getattr(probe.twin, tensors[0]).size(0)] if tensors else [_ANY_EXPERTS, *counts]:
        trial = _Trial(probe, experts)
        try:
            results = trial.stock()
        except RuntimeError:
            continue
        for form in _candidates(numbers, results, trial.name, experts):
            expected = dict(zip(_ROLES, trial.ours(form, _ROLES)))
            roles = tuple(next((role for role, y in expected.items() if agree(x, y)), "") for x in results)
            if all(roles) and ("dense weights" in roles or {"ids", "weights"} <= {*roles}):
                return _completed(
                    trial, form._replace(roles=roles, experts=None if experts == _ANY_EXPERTS else experts)
                )
    raise Mismatch("its results match none of Tilewright's forms of a router")


def _candidates(numbers: list[Any], results: Sequence[Tensor], bias: str | None, experts: int) -> Iterator[Router]:
    counts = [x for x in numbers if type(x) is int and 0 < x <= experts]
    ks = [x.size(-1) for x in results if not x.is_floating_point()][:1] or counts
    ks = [k for k in ks if k < experts or bias]  # a choice of all would prove nothing
    groupings = [(groups, kept) for groups, kept in product(counts, counts) if kept < groups and experts % groups == 0]
    scales = [None, *[float(x) for x in numbers if x > 0 and x != 1]]
    for k, scale, scores, renormalize in product(ks, scales, ("softmax", "sigmoid"), (True, False)):
        yield Router(k, scores, renormalize, bias, (1, None, False), scale)
        for (groups, kept), by_max in product(groupings, (False, True)):
            if k <= kept * experts // groups and (by_max or experts // groups > 1):
                yield Router(k, scores, renormalize, bias, (groups, kept, by_max), scale)


def _in_order(results: Sequence[Tensor]) -> list[Tensor]:
    """Each token's experts by their ids, since `topk(sorted=False)` gives them in any order."""
    ids = next((x for x in results if not x.is_floating_point()), None)
    if ids is None:
        return list(results)
    last = max(index for index, x in enumerate(results) if x.shape == ids.shape and x.is_floating_point())
    return [x.gather(-1, ids.argsort(-1)) if x is ids or index == last else x for index, x in enumerate(results)]


def _completed(trial: _Trial, form: Router) -> Router:
    trial.probe.require_same_gradients(trial.stock, lambda: trial.ours(form, form.roles), [trial.logits])
    if trial.bias is not None:  # some code gives a dropped group's experts a score of zero, which can then win
        trial.bias -= 2
        if not agree(trial.stock(), trial.ours(form, form.roles)):
            raise Mismatch("it may choose an expert from a dropped group")
    dtypes = {dtype: tuple(x.dtype for x in trial.stock(dtype)) for dtype in DTYPES}
    if form.scores == "sigmoid":
        trial.logits -= 30
        if not agree(trial.stock(), trial.ours(form, form.roles)):
            raise Mismatch("it adds an epsilon to its scores or their sum")
    return form._replace(dtypes=dtypes)


ROUTERS = Recognizer(_find_form)


def routed(statements: Any, module: Any, *inputs: Any) -> tuple[Tensor, ...]:
    """`statements(module, logits)`, or with a selection bias after the logits."""
    results = _routed(ROUTERS.form(statements, module), module, *inputs)
    if isinstance(results, str):
        note_stock("router", results)
        return statements(module, *inputs)
    note_fused()
    return results


def _routed(form: Router | str, module: Any, logits: Any, bias: Any = None) -> tuple[Tensor, ...] | str:
    if isinstance(form, str):
        return form
    bias = bias if form.bias is None else getattr(module, form.bias)
    if reason := unserved(logits, bias):
        return reason
    if logits.ndim != 2 or (form.experts is not None and form.experts != logits.size(1)):
        return "its probe did not match for this shape"
    dtypes = form.dtypes[logits.dtype]
    dtype = dtypes[form.roles.index("weights" if "weights" in form.roles else "dense weights")]
    try:
        weights, ids = Route.call(*form.call(logits, bias, dtype))
    except ValueError as error:
        return str(error)
    results = []
    for role, dtype in zip(form.roles, dtypes):
        result = form.result(role, logits, weights, ids)
        results.append(as_dtype(result, dtype))
        if role == "dense weights" and not torch.compiler.is_compiling():
            setattr(results[-1], _CHOICE, ((weights, ids), writes_to(result)))
    return tuple(results)


def choice_behind(dense_weights: Any) -> tuple[Tensor, Tensor] | None:
    """The weights and ids from which our router made these, if it did and they are unchanged."""
    choice, writes = getattr(dense_weights, _CHOICE, (None, None))
    return choice if choice and writes == writes_to(dense_weights) else None
