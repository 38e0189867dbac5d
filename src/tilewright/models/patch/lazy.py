"""A tensor whose values are computed when they are first used, which is usually never.

Autograd sees an ordinary tensor, so hooks, custom functions and gradients work as they would on the real one.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.compat import (
    disable_autocast,
    disable_subclass_torch_function,
    disabled_torch_function,
    make_wrapper_subclass,
    tree_map_only,
)
from tilewright.models.patch.serving import writes_to

_LAZY_VIEWS = {torch.ops.aten.view.default, torch.ops.aten.slice.Tensor, torch.ops.aten.alias.default}


class Recipe:
    """How to compute a lazy tensor: `function(*inputs)`."""

    def __init__(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> None:
        self.function, self.inputs = function, list(inputs)
        self.value: Tensor | None = None
        self._writes = self._write_counts()

    def compute(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        with disable_subclass_torch_function(), disable_autocast():
            return self.function(*inputs).to(dtype).contiguous()

    def current_inputs(self) -> list[Tensor]:
        if self._write_counts() != self._writes:
            raise RuntimeError(
                "tilewright.patch left these logits or attention weights to be computed on first use, and what they "
                "come from has since been changed in place. Use them earlier, or for logits pass fuse_loss=False"
            )
        return [x.recipe.values(x.dtype) if isinstance(x, LazyTensor) else x.detach() for x in self.inputs]

    def values(self, dtype: torch.dtype) -> Tensor:
        if self.value is None:
            with torch.no_grad():
                self.value = self.compute(self.current_inputs(), dtype)
        return self.value

    def gradients(self, grad: Tensor, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        inputs = [x.detach().requires_grad_(needed) for x, needed in zip(self.current_inputs(), needs)]
        with torch.enable_grad():
            result = self.compute(inputs, grad.dtype)
        found = iter(torch.autograd.grad(result, [x for x in inputs if x.requires_grad], grad))
        return [next(found) if needed else None for needed in needs]

    def keep_copy(self, index: int) -> None:
        """For an input that is about to change."""
        if self._write_counts() == self._writes:
            self.inputs[index] = self.inputs[index].detach().clone()
            self._writes = self._write_counts()

    def _write_counts(self) -> list[int]:
        return list(map(writes_to, self.inputs))


class View:
    """A view of a lazy tensor. It shares that one's values, and autograd knows it as a view."""

    def __init__(self, base: LazyTensor, function: Any, args: Sequence[Any]) -> None:
        self.base, self.function, self.args = base, function, args

    def values(self, dtype: torch.dtype) -> Tensor:
        return self.function(self.base._values(), *self.args)


class LazyTensor(Tensor):
    recipe: Recipe | View

    __torch_function__ = disabled_torch_function

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function in _LAZY_VIEWS and torch.is_grad_enabled():
            base, *rest = args
            view = function(meta_like(base), *rest)
            layout = view.shape, view.stride(), view.storage_offset()
            tensor = make_wrapper_subclass(cls, *layout, dtype=base.dtype, device=base.device)
            tensor.recipe = View(base, function, rest)
            return tensor
        args, kwargs = tree_map_only(LazyTensor, LazyTensor._values, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _values(self) -> Tensor:
        return self.recipe.values(self.dtype)

    # These read memory without calling an operator.
    def tolist(self) -> Any:
        return self._values().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._values().detach().requires_grad_(self.requires_grad).numpy(force=force)

    def data_ptr(self) -> int:
        return self._values().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._values().untyped_storage()

    def __dlpack__(self, **options: Any) -> Any:
        return self._values().__dlpack__(**options)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._values())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._values().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._values(), memo)


def meta_like(x: Tensor) -> Tensor:
    return torch.empty(0, dtype=x.dtype, device="meta").as_strided(x.shape, x.stride(), x.storage_offset())


def lazy(function: Callable[..., Tensor], inputs: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return lazy_from(Recipe(function, inputs), LazyTensor, shape, dtype)


def lazy_from(recipe: Recipe, cls: type[LazyTensor], shape: Sequence[int], dtype: torch.dtype) -> Any:
    if torch.is_grad_enabled():
        return _Lazy.apply(recipe, cls, shape, dtype, *recipe.inputs)
    return _wrapper(recipe, cls, shape, dtype)


def _wrapper(recipe: Recipe, cls: type[LazyTensor], shape: Sequence[int], dtype: torch.dtype) -> LazyTensor:
    tensor = make_wrapper_subclass(cls, shape, dtype=dtype, device=recipe.inputs[0].device)
    tensor.recipe = recipe
    return tensor


class _Lazy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: Recipe, cls: Any, shape: Any, dtype: Any, *inputs: Tensor) -> Tensor:
        ctx.recipe = recipe
        return _wrapper(recipe, cls, shape, dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, None, *ctx.recipe.gradients(grad, ctx.needs_input_grad[4:])
