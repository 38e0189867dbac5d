"""Whether a call is being recorded into a graph, which must then hold it as one operator with its autograd rule."""

from __future__ import annotations

import torch

_TRACING_MODES = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)


def is_traced() -> bool:
    """By torch.compile, torch.export, torch.jit.trace or make_fx, or in a fake mode."""
    return (
        torch.compiler.is_dynamo_compiling()
        or torch._C._is_tracing()
        or torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.PreDispatch)
        or (torch._C._len_torch_dispatch_stack() > 0 and any(map(torch._C._get_dispatch_mode, _TRACING_MODES)))
    )


def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting()` is true under torch.compile as well."""
    return torch.compiler._is_exporting_flag


def is_saving_graph() -> bool:
    """By torch.export or torch.jit.trace, which cannot hold every type of argument."""
    return is_exporting() or (not torch.compiler.is_dynamo_compiling() and torch._C._is_tracing())
