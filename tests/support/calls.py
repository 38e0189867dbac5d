"""Arguments for any pointwise overload, made from its schema."""

import itertools
import math

import torch

import tilewright as tw
from support import DEVICE
from tilewright.core import REGISTRY

# Factories take sizes or options where the others take values; tests of their own cover them.
FACTORIES = [name for name in tw.ops() if name.startswith(("arange", "full", "new_", "ones", "scalar_tensor", "zeros"))]
_ALSO_POINTWISE = {
    "_prelu_kernel",
    "_prelu_kernel_backward",
    "_to_copy",
    "clone",
    "fill",
    "glu",
    "glu_backward",
    "zero",
}
_ALSO_POINTWISE |= {"log_sigmoid_backward", "log_sigmoid_forward", "native_dropout_backward"}
_SCANS = {"cumprod", "cumsum"}  # they too may write over their input
_FAMILIES = {op.family for op in REGISTRY.values() if op.elementwise} - _SCANS | _ALSO_POINTWISE
POINTWISE = [name for name in tw.ops() if REGISTRY[name].family in _FAMILIES and not REGISTRY[name].draws]

_CHOICES = {
    "rounding_mode": [None, "floor", "trunc"],
    "approximate": ["none", "tanh"],
    "decimals": [1, -1],
    "dim": [0],
    "alpha": [1, 2],
    "eps": [None, 0.125],
    "exponent": [2, 5, 3, 0, 1, 0.5, -0.5, -1, -2, 1.75],
    "is_result": [False, True],
    "self_is_result": [False, True],
    "non_blocking": [False],
    "min": [0, None],
    "max": [3, None],
    "min_val": [1],
    "max_val": [3],
    "lambd": [0.5],
    "negative_slope": [0.25],
    "weight": [0.25, 0.75],
    "nan": [None, 1.5],
    "posinf": [None],
    "neginf": [-4.0],
    "scale": [1.5],
}


def edge_values(dtype):
    if dtype is torch.bool:
        return [False, True]
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        values = [0, 1, 2, 3, 5, 7, 8, 31, 64, 100, info.max, -1, -2, -3, -7, -100, info.min]
        return [value for value in values if value >= info.min]
    info = torch.finfo(dtype)
    sizes = [0.0, info.tiny / 4, 1e-3, 0.3, 0.5, 1.0, 1.5, 2.5, 3.0, 7.0, 21.0, 100.0, info.max, math.inf]
    return [*sizes, *(-size for size in sizes), math.nan]


def value_grid(dtypes):
    """Tensors that hold every pair of edge values in the first two, and a shuffle of them in the rest."""
    generator = torch.Generator().manual_seed(0)
    columns = [torch.tensor(edge_values(dtype), dtype=dtype) for dtype in dtypes]
    first, second = len(columns[0]), len(columns[min(1, len(columns) - 1)])
    place = torch.arange(2 * first * second)
    picks = [place % first, place // first % second]
    picks += [torch.randint(len(column), place.shape, generator=generator) for column in columns[2:]]
    return [column[pick].to(DEVICE) for column, pick in zip(columns, picks, strict=False)]


def tensor_arguments(name):
    return [a for a in REGISTRY[name].overload._schema.arguments if "Tensor" in str(a.type) and not a.is_out]


def calls(name, tensors, number=3):
    """Keyword arguments, less `out=`, for each choice of the overload's other arguments."""
    given = dict(zip((a.name for a in tensor_arguments(name)), tensors, strict=True))
    for key in given.keys() & {"mask", "condition"}:
        given[key] = given[key].bool()
    if "value" in given:
        given["value"] = given["value"].flatten()[-1]
    if "buffer" in given:
        given["buffer"] = (-given["self"].double().abs()).exp().to(given["self"].dtype)
    if name == "glu_backward":
        given["grad_output"] = torch.atleast_1d(given["self"]).chunk(2)[0].flip(0)
    choices = {
        a.name: [given[a.name]] if a.name in given else _CHOICES.get(a.name, [number if _is_number(a) else None])
        for a in REGISTRY[name].overload._schema.arguments
        if not a.is_out
    }
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def _is_number(argument):
    return str(argument.type) in ("number", "float")


def invoke(name, arguments, outs=()):
    """Calls the overload, on a copy of the tensor that it writes."""
    overload = REGISTRY[name].overload
    schema = overload._schema.arguments
    values = {**arguments, **dict(zip([a.name for a in schema if a.is_out], outs, strict=True))}
    values |= {a.name: copy_of(values[a.name]) for a in schema if a.is_write}
    positional = [values[a.name] for a in schema if not a.kwarg_only]
    return lambda: overload(*positional, **{a.name: values[a.name] for a in schema if a.kwarg_only})


def out_count(name):
    return sum(a.is_out for a in REGISTRY[name].overload._schema.arguments)


def copy_of(x):
    """With the same strides, gaps and overlaps."""
    storage = x.untyped_storage().clone()
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())


def outcome(function):
    """The result, or the error."""
    try:
        return function()
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
        return error
