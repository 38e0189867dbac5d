"""Under `tilewright.verify`, compares a patched module's call with its own stock forward, which runs on a copy."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tilewright.compat import has_hooks, tree_leaves
from tilewright.models.checkpoints.layers import PackedLinear, PackedModule
from tilewright.models.patch import fp8, installation
from tilewright.models.patch.lazy import LazyTensor
from tilewright.models.patch.packed_layers import unpacked_twin
from tilewright.runtime import native
from tilewright.runtime.module_calls import NO_FUSED_PART, NOTHING_TO_FUSE, outcome, verifying

_ULPS = {torch.float32: 256}  # of a row's norm that need no second opinion. A 16-bit row gets two
_STOCK_ERRORS = 4  # how many times stock's own error ours may be
_REROUTED_ROWS = 0.05  # the share of tokens that a near tie may send to another expert


def checked_call(verification: Any, module: nn.Module, fused: Any, args: Any, kwargs: Any) -> Any:
    if verification.mismatch:
        return fused(module, *args, **kwargs)
    autocast = {x: torch.get_autocast_dtype(x) for x in ("cpu", "cuda") if torch.is_autocast_enabled(x)}
    call = native.load().unobserved(partial(_copy_of_call, module, args, kwargs, autocast))
    draws = verifying.own_draws
    result = fused(module, *args, **kwargs)
    if verifying.own_draws != draws:
        call = "a patched module's attention has dropout, whose mask is not stock's"
    if isinstance(call, str):
        verification.unchecked[call] += 1
    elif outcome.reason not in (NO_FUSED_PART, NOTHING_TO_FUSE) and not verification.mismatch:
        name = type(module).__name__
        try:
            difference = native.load().unobserved(partial(_difference, call, result))
        except torch.OutOfMemoryError:
            verification.unchecked["there was no memory for the copies"] += 1
            return result
        if difference:
            verification.mismatch = f"A patched {name} disagrees with its stock forward: {difference}"
            raise AssertionError(verification.mismatch)
        verification.agreed[f"patched {name}"] += 1
    return result


class _Call:
    """A stock copy of a module, with copies of its arguments and of the random state, all from before the call."""

    def __init__(self, module: nn.Module, args: Any, kwargs: Any, autocast: dict[str, torch.dtype]) -> None:
        self.autocast = autocast  # by device type
        self.module, self.args, self.kwargs = _copied((module, args, kwargs), module)
        for each in self.module.modules():
            installation.remove(each)
        tensors = chain(module.parameters(), [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)])
        self.gpus = list({x.device for x in tensors if x.is_cuda})
        self.random_states = torch.get_rng_state(), [torch.cuda.get_rng_state(gpu) for gpu in self.gpus]
        self.routes = any([x.ndim == 3 for x in module.parameters()])  # experts' weights are stacked

    def run(self, dtype: torch.dtype | None = None) -> Any:
        """With a dtype, every float tensor is first cast to it, and autocast is off."""
        module, args, kwargs = _copied((self.module, self.args, self.kwargs), self.module, dtype)
        with torch.no_grad(), torch.random.fork_rng(self.gpus), ExitStack() as stack:
            for device_type, narrow in () if dtype else self.autocast.items():
                stack.enter_context(torch.autocast(device_type, narrow, cache_enabled=False))
            torch.set_rng_state(self.random_states[0])
            for gpu, state in zip(self.gpus, self.random_states[1]):
                torch.cuda.set_rng_state(state, gpu)
            return type(module).forward(module, *args, **kwargs)


def _copy_of_call(module: nn.Module, args: Any, kwargs: Any, autocast: dict[str, torch.dtype]) -> _Call | str:
    inner = list(module.modules())[1:]
    if any([has_hooks(x) or installation.obstacle(x) or "_hf_hook" in vars(x) for x in inner]):
        return "a patched module has hooks inside it, which would run twice"
    if torch.is_grad_enabled() and fp8.has_fp8(module):
        return "a patched module trains in FP8, and stock does not"
    if any([isinstance(x, PackedModule) and type(x) is not PackedLinear for x in inner]):
        return "a patched module has packed experts inside it, which have no stock forward"
    if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph was being captured"
    try:
        return _Call(module, args, kwargs, autocast)
    except (TypeError, RuntimeError) as error:
        return f"a patched module's call cannot be copied ({type(error).__name__})"


def _copied(values: Any, module: nn.Module, dtype: torch.dtype | None = None) -> Any:
    """Configs are shared, and so are weights unless they are cast. The module's own hooks are left behind."""

    def cast(x: Tensor) -> Tensor:
        return x.detach().to(dtype) if dtype and x.is_floating_point() else x.detach()

    class Cloning(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return cast(args[0]).clone() if function is Tensor.__deepcopy__ else function(*args, **kwargs or {})

    memo: dict[int, Any] = {id(x): nn.Parameter(cast(x), False) if dtype else x for x in module.parameters()}
    memo |= {id(x): twin for x in module.modules() if (twin := unpacked_twin(x, dtype))}
    memo |= {id(config): config for x in module.modules() if (config := vars(x).get("config")) is not None}
    memo |= {id(x): {} for name, x in vars(module).items() if name.endswith("_hooks")}
    with Cloning():
        return copy.deepcopy(values, memo)


def _difference(call: _Call, result: Any) -> str | None:
    stock, exact = call.run(), None
    for index, (ours, theirs) in enumerate(zip(_rows(result), _rows(stock))):
        if ours is None or theirs is None:
            continue
        if ours.shape != theirs.shape:
            return (
                f"result {index} has {len(ours)} rows of {ours.size(1)}, and stock's {len(theirs)} of {theirs.size(1)}"
            )
        allowed = _ULPS.get(ours.dtype, 2) * torch.finfo(ours.dtype).eps * _norms(theirs)
        if not (_norms(ours.float() - theirs) > allowed).any() and torch.equal(ours.isfinite(), theirs.isfinite()):
            continue
        exact = exact or list(_rows(call.run(torch.float64 if ours.dtype is torch.float32 else torch.float32)))
        error, stock_error = _norms(ours - exact[index]), _norms(theirs - exact[index])
        if call.routes and (narrow := call.autocast.get(ours.device.type)):  # stock's experts may ignore autocast
            stock_error = _norms(list(_rows(call.run(narrow)))[index] - exact[index])
        is_wrong = error > allowed + _STOCK_ERRORS * torch.maximum(stock_error, stock_error.median())
        is_wrong |= (theirs.isfinite() & ~ours.isfinite()).any(1)
        if is_wrong.sum() > (1 + _REROUTED_ROWS * len(ours) if call.routes else 0):
            row = int(is_wrong.int().argmax())
            return f"row {row} of result {index} is off by {error[row]:.3g}, and stock's by {stock_error[row]:.3g}"
    return None


def _rows(result: Any) -> Iterator[Any]:
    """Each float result as a matrix, or None for one that is lazy. A router's are sorted, as its order is open."""
    leaves = tree_leaves(result)
    has_ids = any([isinstance(x, Tensor) and x.dtype is torch.int64 for x in leaves])
    for x in leaves:
        if isinstance(x, LazyTensor) or not (isinstance(x, Tensor) and x.is_floating_point() and x.numel()):
            yield None
        else:
            rows = torch.atleast_2d(x.detach()).flatten(0, -2)
            yield rows.sort().values if has_ids else rows


def _norms(rows: Tensor) -> Tensor:
    return rows.float().nan_to_num(0, 0, 0).norm(dim=1)
