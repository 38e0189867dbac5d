"""Lets a dry run follow code that reads its masks and token ids on the host, as `generate` does."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.compat import TorchDispatchMode, schema_of, storage_id, tree_leaves, tree_map, tree_map_only
from tilewright.core.op import is_view

_MAX_BYTES = 2**23  # of a storage whose values are kept. A larger one is a mask, which only kernels read
_META, _CPU = torch.device("meta"), torch.device("cpu")


class MetaValues(TorchDispatchMode):
    """Computes the values of integer and bool meta tensors on the CPU.

    An integer that is random or comes from floats, such as a chosen token, is 1. Any other unknown value is 0.
    """

    def __init__(self) -> None:
        super().__init__()
        # By the meta storage's id. Holding that storage keeps the id unique.
        self._storages: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self._layouts: dict[str, Any] = {}  # most meta kernels are slow Python, and a model's layers repeat them

    def __torch_dispatch__(self, overload: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if is_view(overload) or not all([x.is_meta for x in tensors]):
            return overload(*args, **kwargs)
        if overload is torch.ops.aten._local_scalar_dense.default or kwargs.get("device") == _CPU:
            return overload(*tree_map_only(Tensor, self._on_cpu, args), **kwargs)
        if tensors and all(map(_is_tracked, tensors)) and torch.Tag.dynamic_output_shape in overload.tags:
            return tree_map_only(Tensor, self._on_meta, self._computed(overload, args, kwargs))

        result = self._shapes(overload, args, kwargs)
        results = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        if _is_computable(overload) and all(map(_is_tracked, tensors + results)):
            for x, value in zip(results, tree_leaves(self._computed(overload, args, kwargs))):
                self._on_cpu(x).copy_(value)
        elif not schema_of(overload).is_mutable:
            for x in filter(_is_tracked, results):
                self._on_cpu(x).fill_(x.dtype is not torch.bool)
        return result

    def _computed(self, overload: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = tree_map_only(Tensor, self._on_cpu, (args, kwargs))
        return overload(*args, **kwargs | ({"device": _CPU} if "device" in kwargs else {}))

    def _shapes(self, overload: Any, args: Any, kwargs: Any) -> Any:
        if schema_of(overload).is_mutable:
            return overload(*args, **kwargs)
        key = repr((overload, tree_map_only(Tensor, _Layout, (args, kwargs))))
        if key not in self._layouts:
            self._layouts[key] = tree_map_only(Tensor, _Layout, result := overload(*args, **kwargs))
            return result
        return tree_map(lambda x: x.empty() if type(x) is _Layout else x, self._layouts[key])

    def _on_cpu(self, x: Tensor) -> Tensor:
        if not _is_tracked(x):
            return torch.zeros((), dtype=x.dtype, device=_CPU).expand(x.shape)
        if storage_id(x) not in self._storages:
            values = torch.zeros(x.untyped_storage().nbytes(), dtype=torch.uint8, device=_CPU)
            self._storages[storage_id(x)] = x.untyped_storage(), values.untyped_storage()
        storage = self._storages[storage_id(x)][1]
        return torch.empty(0, dtype=x.dtype, device=_CPU).set_(storage, x.storage_offset(), x.shape, x.stride())

    def _on_meta(self, value: Tensor) -> Tensor:
        x = _Layout(value).empty()
        self._on_cpu(x).copy_(value)
        return x


class _Layout:
    def __init__(self, x: Tensor) -> None:
        self._fields = tuple(x.shape), x.stride(), x.dtype

    def __repr__(self) -> str:
        return repr(self._fields)

    def empty(self) -> Tensor:
        shape, strides, dtype = self._fields
        return torch.empty_strided(shape, strides, dtype=dtype, device=_META)


def _is_computable(overload: Any) -> bool:
    """A random operator would advance the user's generator, and the CPU has no `histc` of integers."""
    is_random = torch.Tag.nondeterministic_seeded in overload.tags
    return overload.namespace == "aten" and not is_random and overload.overloadpacket is not torch.ops.aten.histc


def _is_tracked(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex()) and x.untyped_storage().nbytes() <= _MAX_BYTES
