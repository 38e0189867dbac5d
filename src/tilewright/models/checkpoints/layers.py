"""Modules that hold packed weights. This file does not import transformers."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from tilewright.core.dtypes import HALVES
from tilewright.models.checkpoints.read_only import ReadOnlyWeight, refuse_write
from tilewright.operators.checks import as_dtype, described
from tilewright.operators.packed_weight import PackedWeight, blocking_of


def frozen(x: Tensor) -> nn.Parameter:
    """A parameter is kept, so that layers can share it. It is no buffer, which DDP would broadcast at every step."""
    return x if isinstance(x, nn.Parameter) and not x.requires_grad else nn.Parameter(x, requires_grad=False)


def _as_bytes(x: Tensor) -> Tensor:
    """It is flattened first, because a last dimension of one may have any stride."""
    return x.flatten().view(torch.int8).view(*x.shape[:-1], x.size(-1) * x.itemsize)


class PackedModule(nn.Module):
    """Holds packed weights as frozen parameters, which follow it to a device and never change their dtype.

    dtype: that of the weights which it shows. A product rounds them to the dtype of its input.
    """

    _is_hf_initialized = True  # or transformers would initialise its weights

    def __init__(self, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.dtype = dtype
        self._scale_dtypes: dict[str, torch.dtype] = {}  # by the name of each packed weight

    def hold(self, name: str, weight: PackedWeight) -> None:
        """16-bit scales are held as bytes. PEFT widens every 16-bit float parameter, and DDP cannot send int16."""
        blocking_of(*weight.parts)
        self._scale_dtypes[name] = weight.scales.dtype
        if weight.scales.dtype in HALVES:
            weight = weight._replace(scales=_as_bytes(weight.scales))
        for field, x in weight._asdict().items():
            self.register_parameter(f"{name}_{field}", None if x is None else frozen(x))

    def held(self, name: str) -> PackedWeight:
        own: dict[str, Any] = self._parameters
        scales = own[name + "_scales"]
        if scales.dtype is torch.int8:
            scales = scales.view(self._scale_dtypes[name])
        return PackedWeight(own[name + "_values"], scales, own[name + "_outer_scales"], own[name + "_order"])

    def held_names(self) -> set[str]:
        """Of the parameters that make up its packed weights."""
        return {f"{name}_{field}" for name in self._scale_dtypes for field in PackedWeight._fields}

    def count_weights(self) -> int:
        return sum([self.held(name).shape.numel() for name in self._scale_dtypes])

    def held_state(self) -> dict[str, Tensor]:
        """Those parameters as a state dict has them, where scales have their own dtype."""
        own = {name: x for name, x in self._parameters.items() if name in self.held_names() and x is not None}
        return own | {name + "_scales": self.held(name).scales for name in self._scale_dtypes}

    def parameters_from(self, state: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
        """Its packed tensors in a state dict, as it holds them. They mean nothing apart, so it takes all or none."""
        given = {name: state[prefix + name] for name in self.held_names() if prefix + name in state}
        if not given:
            return {}
        own, held = self.held_state(), dict[str, Any](self._parameters)
        for name in sorted(given.keys() | own.keys()):
            theirs, ours = [described(x[name]) if name in x else "absent" for x in (given, own)]
            if theirs != ours:
                raise ValueError(f"{prefix}{name} is {theirs} in the state dict, and {ours} in the packed model")
        return {name: x if x.dtype is held[name].dtype else _as_bytes(x) for name, x in given.items()}

    def holding(self, parameters: Mapping[str, Tensor]) -> Self:
        """A shallow copy, with these in the place of its own."""
        twin = copy.copy(self)
        vars(twin)["_parameters"] = {**self._parameters, **parameters}
        return twin

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in () if keep_vars else self._scale_dtypes:
            destination[f"{prefix}{name}_scales"] = self.held(name).scales.detach()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        *_, errors = args
        try:
            given = self.parameters_from(state_dict, prefix)
        except ValueError as error:
            errors.append(str(error))
            return
        for name in given.keys() & {each + "_order" for each in self._scale_dtypes}:
            order = getattr(self, name)
            if order.is_meta or not order.equal(given[name].to(order.device)):  # siblings may share the old one
                self.register_parameter(name, frozen(torch.empty_like(order)))
        super()._load_from_state_dict(state_dict | {prefix + name: x for name, x in given.items()}, prefix, *args)

    def shown(self, weight: PackedWeight) -> Tensor:
        from tilewright.operators.packed_linear import unpack

        if torch.compiler.is_compiling():  # the compiler drops it unless its values are read
            return unpack(weight, self.dtype)
        return ReadOnlyWeight(partial(unpack, weight, self.dtype), weight.shape, self.dtype, weight.values.device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("_scale_dtypes", ()):
            refuse_write()
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        packed = [x for name in self._scale_dtypes for x in self.held(name) if x is not None]

        def keeping_dtypes(x: Tensor) -> Tensor:
            is_kept = x.is_floating_point() and any([x is each for each in packed])
            return fn(x.view(torch.int8 if x.itemsize == 1 else torch.int32)).view(x.dtype) if is_kept else fn(x)

        self.dtype = fn(packed[0].new_empty(0, dtype=self.dtype)).dtype
        return super()._apply(keeping_dtypes, recurse)


class PackedLinear(PackedModule, nn.Linear):
    """A linear layer whose weight is frozen and stays packed."""

    def __init__(self, weight: PackedWeight, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.out_features, self.in_features = weight.shape
        self.hold("weight", weight)
        self.register_parameter("bias", bias if bias is None or isinstance(bias, nn.Parameter) else frozen(bias))

    @property
    def packed(self) -> PackedWeight:
        return self.held("weight")

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.shown(self.packed)

    def forward(self, input: Tensor) -> Tensor:
        from tilewright.operators.packed_linear import packed_linear

        return packed_linear(input, self.packed, as_dtype(self.bias, input.dtype))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={blocking_of(*self.packed.parts).format.name}"
