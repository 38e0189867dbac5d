"""Recognises the parts of a gated delta net: the delta rule, its short convolution and its gated norm."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor, nn

from tilewright.models.patch import activations, norms
from tilewright.models.patch.probing.probe import ARITHMETIC, Mismatch, Probe, agree, first, in_dtype
from tilewright.models.patch.probing.recognizer import Recognizer
from tilewright.models.patch.serving import UNMEASURED, fused_forward, reason_in, unserved, uses_our_products
from tilewright.operators.causal_conv import CausalConv, causal_conv1d, causal_conv1d_update
from tilewright.operators.delta_rule import DeltaRule, gated_delta_rule
from tilewright.operators.gated_norm import Activation, GatedRmsNorm, gated_rms_norm
from tilewright.runtime.module_calls import note_fused, note_stock

_RULE_OPERATORS = ARITHMETIC | {
    *("sum", "rsqrt", "exp", "cumsum", "matmul", "pad", "triu", "tril", "masked_fill", "linalg_solve_triangular"),
    *("ones", "zeros", "zeros_like", "eye", "setitem"),
}
_CHUNK = 64


class Kernel(NamedTuple):
    """A part whose stock function has a fixed signature."""

    description: str
    parameters: set[str]  # which single out the functions that are worth a probe
    recognizer: Recognizer[Any]
    run: Callable[..., Any]  # takes the stock function's arguments, and returns the result or why it cannot

    def __call__(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = self.recognizer.form(function)
        if not isinstance(result, str):
            unknown = [name for name, default in result if kwargs.get(name, default) != default]
            try:
                result = f"it was given `{unknown[0]}`" if unknown else self.run(*args, **kwargs)
            except ValueError as error:
                result = reason_in(error)
        if isinstance(result, str):
            note_stock(self.description, result)
            return function(*args, **kwargs)
        note_fused()
        return result


def _unknown_options(probe: Probe, run: Callable[..., Any]) -> tuple[tuple[str, Any], ...]:
    """The function's parameters that ours lacks, each with its default."""
    ours = inspect.signature(run).parameters
    parameters = inspect.signature(probe.function).parameters.values()
    return tuple((x.name, x.default) for x in parameters if x.name not in ours and x.default is not x.empty)


def _rule(
    query: Any,
    key: Any,
    value: Any,
    g: Any,
    beta: Any,
    *,
    initial_state: Any = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Any = None,
    **ignored: Any,
) -> Any:
    if reason := unserved(query, key, value, g, beta, initial_state):
        return reason
    if not uses_our_products(query.device):
        return UNMEASURED
    options: dict[str, Any] = {"initial_state": initial_state, "output_final_state": output_final_state}
    return gated_delta_rule(
        query, key, value, g, beta, normalize_qk=use_qk_l2norm_in_kernel, cu_seqlens=cu_seqlens, **options
    )


def _find_rule(probe: Probe) -> Any:
    probe.operators, probe.size_limit = _RULE_OPERATORS, _CHUNK

    def inputs(length: int) -> list[Tensor]:
        q, k, v = [probe.random(2, length, 2, size) / 4 for size in (8, 8, 4)]
        return [q, k, v, -probe.random(2, length, 2).abs() / 4, probe.random(2, length, 2).sigmoid()]

    def results(tensors: list[Tensor], state: Tensor | None, normalizes: bool) -> tuple[Any, Any]:
        q, k, v, g, beta = tensors
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": normalizes}
        ours = DeltaRule(q, k, v, g, beta, state, None, None, normalizes, True)
        return lambda: probe.run(q, k, v, g=g, beta=beta, **options), ours.reference

    state, short = probe.random(2, 2, 8, 4), inputs(3)
    pairs = [results(inputs(_CHUNK + 2), None, True), results(inputs(1), state, False)]
    narrow = results(in_dtype(short, torch.bfloat16), state, True)
    if not all([agree(stock(), ours(), slack=10) for stock, ours in pairs]) or not agree(*[run()[0] for run in narrow]):
        raise Mismatch("its results are not those of the gated delta rule")
    probe.require_same_gradients(*results(short, state, True), [*short, state])
    return _unknown_options(probe, _rule)


def _convolve(
    hidden_states: Any,
    weight: Any,
    bias: Any = None,
    activation: Any = None,
    *,
    seq_idx: Any = None,
    cu_seq_lens_q: Any = None,
    **ignored: Any,
) -> Any:
    if reason := _convolution_obstacle(hidden_states, weight, bias, activation):
        return reason
    boundaries = cu_seq_lens_q if seq_idx is None else None
    return causal_conv1d(hidden_states, weight, bias, activation=activation, cu_seqlens=boundaries, seq_idx=seq_idx)


def _update(hidden_states: Any, conv_state: Any, weight: Any, bias: Any = None, activation: Any = None) -> Any:
    if reason := _convolution_obstacle(hidden_states, weight, bias, activation) or unserved(conv_state):
        return reason
    if torch.is_grad_enabled():
        return "its decoding step has no gradient"
    return causal_conv1d_update(hidden_states, conv_state, weight, bias, activation)


def _convolution_obstacle(x: Any, weight: Any, bias: Any, activation: Any) -> str | None:
    return unserved(x, weight, bias) or (None if activation in (None, "silu") else f"its activation is {activation}")


def _find_convolution(probe: Probe, updates: bool) -> Any:
    probe.operators, probe.size_limit = activations.OPERATORS | {"conv1d", "copy"}, 1
    for length, activation in product((1, 6), (None, "silu")):
        x, weight, bias, state = probe.random(2, 3, length), probe.random(3, 4), probe.random(3), probe.random(2, 3, 4)
        expected = CausalConv(x, weight, bias, activation, state if updates else None, None, None).reference()
        shifted = torch.cat([state, x], -1)[..., -4:] if updates else state
        result = probe.run_unchecked(x, *[state] * updates, weight, bias, activation)
        if not agree([result, state], [expected, shifted]):
            raise Mismatch("its results are not those of a causal convolution")
    return _unknown_options(probe, _update if updates else _convolve)


KERNELS = (
    Kernel("delta rule", {"g", "beta", "initial_state"}, Recognizer(_find_rule), _rule),
    Kernel("convolution", {"conv_state", "weight"}, Recognizer(lambda probe: _find_convolution(probe, True)), _update),
    Kernel(
        "convolution", {"weight", "activation"}, Recognizer(lambda probe: _find_convolution(probe, False)), _convolve
    ),
)


class GatedNorm(NamedTuple):
    weight: str
    eps: float
    activation: Activation
    dtypes: tuple[Any, ...] = ()  # the pairs of the input's and the weight's that the probe matched


def _find_gated_norm(probe: Probe) -> GatedNorm:
    probe.operators, x = norms.OPERATORS | activations.OPERATORS, norms.probe_rows(probe)
    (name,), gate = probe.dependencies.tensors, 4 * probe.random(*x.shape)

    def reference(form: GatedNorm) -> Callable[[Tensor, Tensor], Tensor]:
        return lambda x, gate: GatedRmsNorm(x, gate, getattr(probe.twin, name), form.eps, form.activation).reference()

    forms = [GatedNorm(name, *options) for options in product(norms.epsilons(probe), get_args(Activation))]
    form = first(forms, lambda form: probe.matches(reference(form), x, gate), "a gated norm")
    leaves = [x, gate, getattr(probe.twin, name)]
    probe.require_same_gradients(lambda: probe.run(x, gate), lambda: reference(form)(x, gate), leaves)
    pairs = norms.dtype_pairs(probe)
    return form._replace(dtypes=tuple(p for p in pairs if probe.matches(reference(form), *in_dtype((x, gate), p[0]))))


_GATED_NORMS = Recognizer(_find_gated_norm)


def is_gated_norm(module: nn.Module) -> bool:
    return not isinstance(_GATED_NORMS.learn(type(module).forward, module), str)


def _gated_norm(module: Any, x: Any, gate: Any) -> Tensor | str:
    form = _GATED_NORMS.form(type(module).forward, module)
    if isinstance(form, str):
        return form
    weight = getattr(module, form.weight)
    if reason := unserved(gate, x, weight):
        return reason
    if (x.dtype, weight.dtype) not in form.dtypes or x.shape != gate.shape or x.shape[-1:] != weight.shape:
        return "its probe did not match for these dtypes or shapes"
    return gated_rms_norm(x, gate, weight, form.eps, activation=form.activation)


gated_norm = fused_forward("gated norm", _gated_norm, 2)
