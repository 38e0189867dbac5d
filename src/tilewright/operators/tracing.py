"""Whether a call is being recorded into a graph, which must then hold it as one operator with its autograd rule."""

from __future__ import annotations

from torch.compiler import is_dynamo_compiling

from tilewright.compat import is_exporting, is_jit_tracing, is_tracing_by_dispatch


def is_traced() -> bool:
    """By torch.compile, torch.export, torch.jit.trace or make_fx, or in a fake mode."""
    return is_dynamo_compiling() or is_jit_tracing() or is_tracing_by_dispatch()


def is_saving_graph() -> bool:
    """By torch.export or torch.jit.trace, which cannot hold every type of argument."""
    return is_exporting() or (not is_dynamo_compiling() and is_jit_tracing())
