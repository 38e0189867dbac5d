"""One guard for a model: all that its forward can depend on, read on each call of `generate`."""

from __future__ import annotations

import copy
import sys
import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from inspect import getattr_static
from itertools import chain
from types import FunctionType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, autocast, nn
from transformers import PreTrainedConfig, PreTrainedModel, masking_utils
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tilewright.compat import has_global_forward_hooks, hook_tables, storage_id
from tilewright.models.generation.continuous_batching import KEPT_MANAGER
from tilewright.models.generation.program import Program, Unreplayable, UnreplayableForNow
from tilewright.models.patch import bnb_layers
from tilewright.models.patch.installation import WeakMethod
from tilewright.models.patch.probing.dependencies import codes_in, home_of, is_from
from tilewright.models.patch.serving import CAPTURING_HOOK, PLAIN_TYPES
from tilewright.operators.checks import ambient_autocast_dtype
from tilewright.operators.library import tensors_in
from tilewright.runtime import native

_REGISTRIES = (ALL_ATTENTION_FUNCTIONS, ALL_EXPERTS_FUNCTIONS, masking_utils.ALL_MASK_ATTENTION_FUNCTIONS)
# A decode step does not depend on these attributes.
_UNREAD = (
    "generate",
    "generation_config",
    "_loss_function",
    "_require_grads_hook",
    "_require_grads_hooks",
    KEPT_MANAGER,
)
# Each time that checkpointing is enabled, as it is after each of GRPO's rollouts, transformers adds one more such hook.
_UNHASHED = (*_UNREAD, *codes_in(PreTrainedModel.enable_input_require_grads.__code__))
# Their code only computes. Anyone else's may count, log or branch in ways that a graph would not repeat.
_TRUSTED = {"torch", "transformers", "peft", "tilewright", "accelerate", "trl", "huggingface_hub", "kernels"}
_TRUSTED |= sys.stdlib_module_names
_WRAPPERS = ("accelerate.", "trl.", "torch.amp.")
# transformers leaves these in place after hidden states were asked for, and after gradient checkpointing.
_IDLE_HOOKS = (CAPTURING_HOOK, "make_inputs_require_grads")


class ModelState:
    """`key` changes with any attribute, child, hook or class of a module, any config, and any function that they name.

    Weights are not in it. A graph reads their values itself, and `Watch` checks their addresses.
    """

    def __init__(self, model: nn.Module) -> None:
        opened = nn.Module, PreTrainedConfig
        contents, self._classes, self.tensors, self.others = native.load().fingerprint(model, opened, _UNHASHED)
        classes = sorted({base for cls in self._classes for base in cls.__mro__}, key=id)
        namespaces = [*map(vars, classes), *self._globals, vars(F), *_REGISTRIES]
        functions = filter(callable, chain.from_iterable([namespace.values() for namespace in namespaces]))
        self.nf4_tensors, nf4_forms = _nf4_in(model) if any(map(bnb_layers.is_bnb_class, self._classes)) else ([], ())
        self.tensors += self.nf4_tensors
        self.key = contents, hash(tuple(map(id, functions))), has_global_forward_hooks(), nf4_forms

    @cached_property
    def _globals(self) -> list[Mapping[str, Any]]:
        homes = sorted({cls.__module__ for cls in self._classes} | {masking_utils.__name__})
        return [vars(sys.modules[home]) for home in homes if home.startswith("transformers.")]

    def obstacle(self, model: nn.Module) -> str | None:
        """Why no step of the model can be replayed, if that shows without running one."""
        for name, value in chain.from_iterable([namespace.items() for namespace in self._globals]):
            if type(value) is FunctionType and not (is_trusted(value) or _is_imported(value, name)):
                return f"transformers' `{name}` was replaced"
        if reason := obstacle_in_modules(model):
            return reason
        if helper := next(filter(None, map(_users_helper, self._classes)), None):
            return f"{helper} was replaced"
        if (users := next(filter(_is_users_function, self.others), None)) is not None:
            return f"a module holds `{getattr(users, '__name__', type(users).__name__)}`, which a graph would not call"
        return None


def _nf4_in(model: nn.Module) -> tuple[list[Tensor], tuple[Any, ...]]:
    """bitsandbytes keeps scales where the fingerprint does not look. Returns each layer's tensors, and their count."""
    layers = [bnb_layers.nf4_layer(module) for module in filter(bnb_layers.is_bnb_layer, model.modules())]
    tensors = [[] if isinstance(layer, str) else tensors_in(layer[0]) for layer in layers]
    return list(chain.from_iterable(tensors)), tuple(map(len, tensors))


def obstacle_in_modules(model: nn.Module) -> str | None:
    nf4_weights = set()
    for module in model.modules():
        state, cls = vars(module), type(module)
        if _has_users_hook(module):
            return f"a {cls.__name__} has a hook"
        if "_hf_hook" in state:
            return "accelerate offloads it, or spreads it over devices"
        if ("forward" in state and not _is_own_forward(state["forward"], module)) or "_compiled_call_impl" in state:
            return f"the forward of a {cls.__name__} was replaced or compiled"
        if is_bnb := bnb_layers.is_bnb_layer(module):
            if reason := bnb_layers.obstacle(module):
                return f"a {cls.__name__} runs bitsandbytes' code, since {reason}"
            nf4_weights.add(id(module.weight))
        if not ((is_bnb or is_trusted(cls.forward)) and is_trusted(cls.__call__)):
            return f"the forward of {cls.__name__} is not that of transformers, PEFT or PyTorch"
    weights = list(model.parameters())
    if odd := next((type(x) for x in weights if type(x) not in PLAIN_TYPES and id(x) not in nf4_weights), None):
        return f"it has a weight of type {odd.__name__}"
    return "its weights are on several devices" if len({x.device for x in weights}) > 1 else None


def _is_own_forward(forward: Any, module: nn.Module) -> bool:
    """Ours or its class's, perhaps inside the wrappers by which accelerate adds autocast and TRL its own loss."""
    if type(forward) in (WeakMethod, MethodType):
        return forward.__self__ is module and _is_own_forward(forward.__func__, module)
    if forward is type(module).forward or home_of(forward) == WeakMethod.__module__:
        return True
    inner = [x for x in _callables_in(forward) if type(x) is not autocast]
    return (
        _home_of_code(forward).startswith(_WRAPPERS)
        and bool(inner)
        and all([_is_own_forward(x, module) for x in inner])
    )


def _callables_in(wrapper: Any) -> list[Any]:
    cells = [cell.cell_contents for cell in getattr(wrapper, "__closure__", None) or ()]
    return list(filter(callable, (*cells, getattr(wrapper, "__wrapped__", None))))


def autocast_dtype_of(model: Any) -> torch.dtype | None:
    """That under which its forward runs, by a trainer's wrapper or by the caller's context."""
    device_type, callables = model.device.type, [model.forward]
    for found in callables:
        if type(found) is autocast and found.device == device_type:
            with copy.copy(found):  # entering it stores the outer state in it
                return ambient_autocast_dtype(device_type)
        if _home_of_code(function := getattr(found, "__func__", found)).startswith(_WRAPPERS):
            callables += _callables_in(function)
    return ambient_autocast_dtype(device_type)


def _has_users_hook(module: nn.Module) -> bool:
    hooks = chain.from_iterable([table.values() for table in hook_tables(module)[:2]])
    is_idle = [getattr(hook, "__name__", "") in _IDLE_HOOKS and is_trusted(hook) for hook in hooks]
    return has_global_forward_hooks() or not all(is_idle)


def is_trusted(function: Any) -> bool:
    return is_from(_TRUSTED, function, _home_of_code)


def _home_of_code(function: Any) -> str:
    """accelerate wraps a forward in an object."""
    return home_of(function) or (home_of(type(function).__call__) if hasattr(function, "model_forward") else "")


def _is_users_function(x: Any) -> bool:
    if isinstance(x, partial | MethodType):
        return _is_users_function(x.func if isinstance(x, partial) else x.__func__)
    function = x if type(x) is FunctionType else type(x).__call__ if callable(x) else None
    return type(function) is FunctionType and not is_trusted(function)


def _users_helper(cls: type) -> str | None:
    """A method of a modelling file's class, which its forward may call, and for which a user has put in another."""
    for base in [base for base in cls.__mro__ if base.__module__.startswith(("transformers.models.", "peft."))]:
        for name in vars(base):
            if name not in ("__init__", "_init_weights") and _is_users_function(getattr_static(cls, name)):
                return f"{base.__name__}.{name}"
    return None


def _is_imported(function: FunctionType, name: str) -> bool:
    """A modelling file imports functions from optional packages too."""
    return function.__name__ == name and function.__module__ == home_of(function) != "__main__"


class Watch:
    """The rest of the guard, for one graph. It keeps no weight alive."""

    def __init__(self, state: ModelState, storages: Collection[int]) -> None:
        """`storages` are those that the graph reads."""
        plain = [(index, x) for index, x in enumerate(state.tensors) if type(x) in PLAIN_TYPES and not x.is_sparse]
        self._indices = [index for index, x in plain if storage_id(x) in storages]
        self._layouts = self._layouts_in(state)
        # The key holds these objects' addresses, and a new object may get the address of one that was freed.
        self._alive = [weakref.ref(x) for x in state.others if type(x).__weakrefoffset__]
        self._kept = [x for x in state.others if not type(x).__weakrefoffset__]

    def holds(self, state: ModelState) -> bool:
        """For a state with the same key."""
        return self._layouts_in(state) == self._layouts and all([ref() is not None for ref in self._alive])

    def tensors_in(self, state: ModelState) -> list[Tensor]:
        return [state.tensors[index] for index in self._indices]

    def _layouts_in(self, state: ModelState) -> int:
        return native.load().hash_layouts(self.tensors_in(state))


@contextmanager
def left_unchanged(holders: list[dict[Any, Any]], program: Program) -> Iterator[None]:
    """A replay would not repeat an assignment. Tensors that came from the recording's made-up tokens are taken back.

    Any other change stays, since another thread may have made it.
    """
    before = [dict(holder) for holder in holders]
    try:
        yield
    finally:
        changes = [(now, old, key) for now, old in zip(holders, before) for key in _changed_keys(now, old)]
        made_up = [
            (now, old, key)
            for now, old, key in changes
            if any([storage_id(x) in program.creators for x in tensors_in([now.get(key)])])
        ]
        for now, old, key in made_up:
            if key in old:
                now[key] = old[key]
            else:
                del now[key]
    if made_up:
        raise Unreplayable("its decode step keeps a tensor of its own")
    if changes:
        raise UnreplayableForNow("an attribute changed while its decode step was recorded")


def _changed_keys(now: dict[Any, Any], old: dict[Any, Any]) -> list[Any]:
    return [key for key in now | old if now.get(key, now) is not old.get(key, old) and key not in _UNREAD]
