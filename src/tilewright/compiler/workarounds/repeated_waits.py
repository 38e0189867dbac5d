"""Drops a wait for matrix instructions that directly follows another.

Triton ends a tile with one wait for each accumulator. The second does nothing, but ptxas then serialises every
wgmma instruction of the kernel, which costs a third of its speed.
"""

from __future__ import annotations

import re
from typing import Any

from triton.runtime.cache import get_cache_manager

_WAIT = r"\twgmma\.wait_group\.sync\.aligned 0;\n"
_INERT = r"(?:\n|\t(?://|\.loc|mov\.).*\n|\$L__tmp\d+:\n)"  # comments, copies and debug labels
_REPEATED = re.compile(rf"({_WAIT}{_INERT}*){_WAIT}")
_FILE = "without_repeated_waits.cubin"


def drop_repeated_waits(kernel: Any, backend: Any, options: Any) -> None:
    """Assembles the kernel again if it has any. The result is kept beside it in Triton's cache."""
    ptx, count = kernel.asm["ptx"], 1
    while count:
        ptx, count = _REPEATED.subn(r"\1", ptx)
    if ptx == kernel.asm["ptx"]:
        return
    cache = get_cache_manager(kernel.hash)
    if not (group := cache.get_group(_FILE)):  # a group of one, since groups have checksums
        group = {_FILE: cache.put(backend.make_cubin(ptx, {}, options, backend.target.arch), _FILE)}
        cache.put_group(_FILE, group)
    with open(group[_FILE], "rb") as file:
        kernel.kernel = kernel.asm["cubin"] = file.read()
    kernel.asm["ptx"] = ptx
