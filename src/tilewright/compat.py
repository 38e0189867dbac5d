"""The private names of PyTorch that we use, and what differs by release, so that a new one breaks only this module.

Most are plain aliases, because Dynamo recognises them by identity. runtime/native/registration.h has the two in C++.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch._C._dynamo import eval_frame
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch.autograd import forward_ad
from torch.nn.modules import module as _every_module
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only

_Function = TypeVar("_Function", bound=Callable[..., Any])
_TRACING_MODES = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)
_MODULE_CALL = torch.nn.Module._wrapped_call_impl  # `__call__`, even if that was replaced before this import

# Context managers
below_autograd = torch._C._AutoDispatchBelowAutograd
below_view_tracking = torch._C._AutoDispatchBelowADInplaceOrView
disable_autocast = torch._C._DisableAutocast
disable_subclass_torch_function = torch._C.DisableTorchFunctionSubclass
disable_torch_function = torch._C.DisableTorchFunction
enable_torch_function = torch._C._EnableTorchFunction

# The calling thread's state
current_autograd_node = torch._C._current_autograd_node
current_backward_id = torch._C._current_graph_task_id
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_functorch_active = torch._C._are_functorch_transforms_active
is_jit_tracing = torch._C._is_tracing
is_torch_function_mode_enabled = torch._C._is_torch_function_mode_enabled

# The dispatcher
dispatch_key_for_device = torch._C._dispatch_key_for_device
has_any_kernel = torch._C._dispatch_has_kernel
has_kernel_for_key = torch._C._dispatch_has_kernel_for_dispatch_key
parse_schema = torch._C.parse_schema

# PyTorch's own functions, whatever a program has put in their place
builtin_functions = torch._C._VariableFunctions
builtin_linear = torch._C._nn.linear
builtin_sdpa = torch._C._nn.scaled_dot_product_attention

# Tensor subclasses
disabled_torch_function: Any = torch._C._disabled_torch_function_impl
make_wrapper_subclass: Any = torch.Tensor._make_wrapper_subclass

shares_storage = torch._C._is_alias_of  # type: ignore[attr-defined]
spin_gpu = torch.cuda._sleep  # for a number of clock cycles


def aten_overload_names() -> list[str]:
    """All that the dispatcher knows, such as "add.Tensor" and "silu"."""
    return [name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]


def schema_of(overload: OpOverload) -> torch.FunctionSchema:
    return overload._schema


def call_at_key(overload: OpOverload, key: torch.DispatchKey, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the kernel that is registered for that dispatch key."""
    return overload._op_dk(key, *args, **kwargs)


def storage_id(tensor: torch.Tensor) -> int:
    """Unlike an address, this also tells meta tensors' storages apart."""
    return tensor.untyped_storage()._cdata


# These take a tensor. A function in Python would take three times as long, and `id` calls the audit hooks.
tensor_id: Callable[[torch.Tensor], int] = operator.attrgetter("_cdata")
view_base: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_base")
write_count: Callable[[torch.Tensor], int] = operator.attrgetter("_version")


def has_hooks(module: torch.nn.Module) -> bool:
    """Its own or global ones, forward or backward."""
    own, every = module.__dict__, _every_module  # a class with `__getattr__` is slow to read even a plain attribute
    return bool(
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
    )


def is_intercepted(module: torch.nn.Module) -> bool:
    """Whether calling it may run more than its forward: a hook, a compiled form, or another `__call__`."""
    if has_hooks(module) or "_compiled_call_impl" in module.__dict__:
        return True
    # While it traces, PyTorch itself replaces `Module.__call__`.
    return type(module).__call__ is not _MODULE_CALL and not torch.compiler.is_compiling()


def has_global_forward_hooks() -> bool:
    return bool(_every_module._global_forward_hooks or _every_module._global_forward_pre_hooks)


def hook_tables(module: torch.nn.Module) -> list[dict[int, Any]]:
    return [module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks]


def saved_tensor_hooks() -> Any:
    """The innermost pair, or None. There is one inside a function that `torch.utils.checkpoint` will run again."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def has_checkpoint_overrides() -> bool:
    """Inside `set_checkpoint_early_stop` or `set_checkpoint_debug_enabled`."""
    checkpoint = torch.utils.checkpoint
    return checkpoint._enable_checkpoint_early_stop is False or bool(checkpoint._checkpoint_debug_enabled)


def after_backward(callback: Callable[[], None]) -> None:
    """Called during a backward pass, it runs the callback as that pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_keeps_graph() -> bool:
    """Called during a backward pass, whether that has `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def _read_exporting_flag() -> bool:
    return torch.compiler._is_exporting_flag


# In torch 2.11 the public function is true under torch.compile as well, and torch 2.16 has no flag.
is_exporting = torch.compiler.is_exporting if torch.__version__ >= "2.13.0.dev" else _read_exporting_flag


def has_dispatch_modes() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def is_tracing_by_dispatch() -> bool:
    """In a fake mode, or under make_fx or a non-strict export. Dynamo cannot trace this question."""
    return torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.PreDispatch) or (
        torch._C._len_torch_dispatch_stack() > 0 and any(map(torch._C._get_dispatch_mode, _TRACING_MODES))
    )


@contextmanager
def outside_modes() -> Iterator[None]:
    """Tensor code in the block runs for real, unseen by any dispatch mode or by torch.jit.trace."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with torch.utils._python_dispatch._disable_current_modes():
            yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def is_forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """By torch.func, torch.jit.trace or forward-mode autograd."""
    return is_functorch_active() or is_jit_tracing() or forward_ad._current_level >= 0


def native_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which only serves torch.func and takes as long as a launch."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def compile_only_inlined(function: _Function) -> _Function:
    """torch.compile still traces it inside a caller, but does not start a graph at it."""
    actions = eval_frame._FrameAction
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(actions.SKIP, actions.DEFAULT))
    return function


def hide_from_dynamo(function: _Function) -> _Function:
    """Keeps torch.compile from tracing it and all that it calls. `torch.compiler.disable` would import Dynamo."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def convolves_in_tf32() -> bool:
    return torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"


# Since torch 2.14 the kernel copies a strided argument. Before, its callers did, and it refused or misread one.
GROUP_NORM_TAKES_ANY_STRIDES = torch.__version__ >= "2.14.0.dev"
# Since torch 2.14 an input that equals a bound gets a gradient of zero.
CLAMP_HAS_GRADIENT_AT_BOUNDS = torch.__version__ < "2.14.0.dev"
