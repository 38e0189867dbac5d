"""Recognises an activation, whether it is a module or a function."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn

from tilewright.models.patch.probing.probe import ARITHMETIC, DTYPES, Mismatch, Probe, agree, first
from tilewright.models.patch.probing.recognizer import Recognizer
from tilewright.models.patch.serving import is_altered
from tilewright.operators.activations import MLP_ACTIVATIONS

OPERATORS = ARITHMETIC | {"relu", "gelu", "silu", "sigmoid", "tanh", "erf", "pow", "square"}
GATED_NAMES = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh", "relu": "reglu"}


class Activation(NamedTuple):
    name: str
    gated: str | None  # the name of `activation(gate) * up`


def _find_form(probe: Probe) -> Activation:
    if probe.dependencies.tensors:
        raise Mismatch("it has weights")
    probe.operators = OPERATORS
    x = probe.random(5, 64) * torch.tensor([0.125, 1, 4, 16, 1024], dtype=torch.float32)[:, None]
    result = probe.run(x)
    name = first(MLP_ACTIVATIONS, lambda name: agree(result, MLP_ACTIVATIONS[name](x)), "an activation")
    if not all([probe.matches(MLP_ACTIVATIONS[name], x[None, :4].to(dtype)) for dtype in DTYPES]):
        raise Mismatch("it depends on its input's dtype or rank")
    probe.require_same_gradients(lambda: probe.run(x), lambda: MLP_ACTIVATIONS[name](x), [x])
    return Activation(name, GATED_NAMES.get(name))


_ACTIVATIONS = Recognizer(_find_form)


def learn_activation(act: Any) -> Activation | str:
    if not isinstance(act, nn.Module):
        return _ACTIVATIONS.learn(act)
    is_leaf = not (act._modules or act._parameters)
    return _ACTIVATIONS.learn(type(act).forward, act) if is_leaf else "it has weights"


def activation_of(act: Any) -> Activation | str:
    """What calling it would do now, or why that is not known."""
    if not isinstance(act, nn.Module):
        return _ACTIVATIONS.form(act)
    if is_altered(act):
        return "its activation has a hook or a replaced forward"
    return _ACTIVATIONS.form(type(act).forward, act)
