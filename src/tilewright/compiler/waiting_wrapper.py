"""Makes a user's kernel safe for dependent launch, by calling it from a kernel that first waits."""

from __future__ import annotations

from types import SimpleNamespace

import triton
import triton.language as tl
from triton.compiler import ASTSource

from tilewright.kernels.lang.dependent_launch import wait_for_predecessor


def _wait_and_call(arguments: tl.tuple, KERNEL: tl.constexpr) -> None:
    wait_for_predecessor("wait")
    KERNEL(*arguments)


def with_wait(source: ASTSource) -> ASTSource:
    """The result has the same name and run-time parameters, and Triton inlines the user's kernel into it."""
    kernel = source.fn
    by_name = {kernel.arg_names[path[0]]: value for path, value in source.constants.items() if len(path) == 1}
    name = kernel.repr(SimpleNamespace(signature=source.signature, constants=by_name))
    return ASTSource(
        triton.jit(_wait_and_call, repr=lambda _: name),
        {"arguments": tuple(source.signature.values()), "KERNEL": "constexpr"},
        {(0, *path): value for path, value in source.constants.items()} | {(1,): kernel},
        {(0, *path): attributes for path, attributes in source.attrs.items()},
    )
