"""What a packed layer shows as its `weight`: a tensor that is unpacked when it is read, and refuses every write."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from tilewright.compat import disabled_torch_function, make_wrapper_subclass, schema_of, tree_map_only


def refuse_write() -> NoReturn:
    raise RuntimeError(
        "a packed weight is frozen, and cannot be written to. To merge an adapter, first unpack the weights with "
        "model.dequantize()"
    )


class ReadOnlyWeight(Tensor):
    """It has no storage, so its dtype, device and shape cost nothing. Its views are read-only too."""

    __torch_function__ = disabled_torch_function
    read: Callable[[], Tensor]

    def __new__(cls, read: Callable[[], Tensor], shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
        self = make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self.read = read
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, arguments = kwargs or {}, schema_of(func).arguments
        given = dict(zip([argument.name for argument in arguments], args)) | kwargs
        for argument in arguments:
            if argument.alias_info and argument.alias_info.is_write:
                tree_map_only(cls, lambda _: refuse_write(), given.get(argument.name))
        if func is torch.ops.aten.detach.default:
            return cls(args[0].read, args[0].shape, args[0].dtype, args[0].device)
        args, kwargs = tree_map_only(cls, lambda x: x.read(), (args, kwargs))
        result = func(*args, **kwargs)
        return tree_map_only(Tensor, cls._of, result) if func.is_view else result

    @classmethod
    def _of(cls, x: Tensor) -> Tensor:
        return cls(lambda: x, x.shape, x.dtype, x.device)

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, _: Tensor) -> None:
        refuse_write()

    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.read().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.read().clone()

    def __repr__(self, **unused: Any) -> str:  # type: ignore[override]
        return repr(self.read())
