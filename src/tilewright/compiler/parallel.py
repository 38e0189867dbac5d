"""Compiles many variants at once, in processes, because a lock serialises the compiles within a process."""

from __future__ import annotations

import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import NamedTuple

from triton.backends import backends
from triton.runtime.cache import triton_key

from tilewright.compiler.build import ExceedsSharedMemory, compile_variant
from tilewright.compiler.kernel import Kernel, describe
from tilewright.compiler.variant import Variant
from tilewright.targets import Target

_MAX_THREADS = 1024  # in one program
_MAX_DEFAULT_JOBS = 16  # each may take a gigabyte

_inherited: dict[str, tuple[Variant, Target]] = {}  # filled only in a worker


class Failure(NamedTuple):
    message: str
    exceeds_shared_memory: bool = False


def require_back_end(target: Target) -> None:
    # Hygon's fork also calls its back end "hip".
    if {"cuda": "nvidia", "hip": "amd"}.get(target.backend) not in backends or target.vendor == "hygon":
        raise ValueError(
            f"cannot compile for {target.name}, whose back end is {target.backend!r}: "
            "the cross-compiler drives the NVIDIA and AMD back ends of the installed Triton"
        )


def compile_all(
    variants: Mapping[str, Variant], target: Target, jobs: int | None
) -> Iterator[tuple[str, Kernel | Failure]]:
    """Each key with its result, as they finish."""
    jobs = min(jobs or min(len(os.sched_getaffinity(0)), _MAX_DEFAULT_JOBS), len(variants))
    if jobs <= 1 or multiprocessing.current_process().daemon:  # a daemon may have no children
        yield from ((key, _compile(variant, target)) for key, variant in variants.items())
        return
    triton_key()  # it hashes all of Triton, which each worker would otherwise repeat
    # Forked, because a Triton function cannot be pickled, and may belong to a script that must not run twice.
    pool = forked_pool(jobs, lambda: _inherited.update({key: (variant, target) for key, variant in variants.items()}))
    try:
        keys = {pool.submit(_compile_inherited, key): key for key in variants}
        yield from ((keys[future], future.result()) for future in as_completed(keys))
    finally:
        pool.shutdown(cancel_futures=True)


def forked_pool(jobs: int, prepare: Callable[[], None] = lambda: None) -> ProcessPoolExecutor:
    def start() -> None:
        prepare()
        threading.Thread(target=_exit_with_parent, daemon=True).start()

    return ProcessPoolExecutor(jobs, multiprocessing.get_context("fork"), start)


def _exit_with_parent() -> None:
    """If the parent is killed, the pool's workers would otherwise wait for their next job for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _compile_inherited(key: str) -> Kernel | Failure:
    return _compile(*_inherited[key])


def _compile(variant: Variant, target: Target) -> Kernel | Failure:
    name = variant.kernel.__name__
    if (threads := variant.num_warps * target.warp_size) > _MAX_THREADS:
        return Failure(f"{name} needs {threads} threads, and a program of {target.name} has {_MAX_THREADS}")
    try:
        compiled = compile_variant(variant, target)
    except ExceedsSharedMemory as error:
        return Failure(str(error), exceeds_shared_memory=True)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:  # Triton wraps it once for each device function on the way
            cause = cause.__cause__
        return Failure(f"{name} does not compile for {target.name}: {type(cause).__name__}: {cause}")
    return describe(compiled, target)
