"""The options and features of Triton's AMD back end, which silently ignores an option that does not apply."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any, Literal, TypedDict

import triton
from triton._C import libtriton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend

from tilewright.compiler.variant import TRITON_DTYPES, Variant
from tilewright.core.dtypes import FP8, short_name
from tilewright.targets import Target


class AmdOptions(TypedDict, total=False):
    warp_size: Literal[32, 64]  # the architecture fixes it, so this only asserts it
    waves_per_eu: int
    matrix_instr_nonkdim: Literal[0, 16, 32]
    kpack: Literal[1, 2]
    num_ctas: int
    default_dot_input_precision: Literal["ieee", "tf32", "bf16x3", "bf16x6"]
    allow_flush_denorm: bool
    instrumentation_mode: Literal["", "fpsan", "consan"]


def allowed_values(target: Target) -> dict[str, Sequence[Any]]:
    """For each of AmdOptions that means something on this architecture, in the installed Triton."""
    clusters = libtriton.amd.supports_multi_cta_launch(target.arch)
    sanitizers = [name for name in ("fpsan", "consan") if _ask(f"is_{name}_supported", target.arch)]
    return {
        "warp_size": (target.warp_size,),
        **{name: sorted(values) for name, values in target.gemm.compiler_options.items()},
        "num_ctas": (1, 2, 4, 8, 16) if clusters else (1,),
        "default_dot_input_precision": sorted(_defaults(target).allowed_dot_input_precisions),
        "allow_flush_denorm": (False, True),
        "instrumentation_mode": ("", *sanitizers),
    }


def check_options(options: Mapping[str, Any], target: Target) -> None:
    if not options:
        return
    if target.backend != "hip":
        raise ValueError(f"options ({', '.join(options)}) are for AMD targets, and {target.name} is not one")
    allowed = allowed_values(target)
    for name, value in options.items():
        if name not in allowed:
            raise ValueError(f"{target.name} has no option {name!r}; it has {', '.join(allowed)}")
        if not any([type(value) is type(choice) and value == choice for choice in allowed[name]]):
            raise ValueError(
                f"{name}={value!r} does not apply to {target.name}, "
                f"which takes {list(allowed[name])} in Triton {triton.__version__}"
            )


def check_variant(variant: Variant, target: Target) -> None:
    check_options(
        {name: value for name, value in variant.options.items() if name in AmdOptions.__annotations__}, target
    )
    for dtype in FP8 & {argument.dtype for argument in variant.arguments}:
        if TRITON_DTYPES[dtype].name not in _defaults(target).supported_fp8_dtypes:
            raise ValueError(f"{target.name} has no {short_name(dtype)} in Triton {triton.__version__}")


def scheduling_features(target: Target) -> dict[str, bool]:
    """Asks the back end itself, so the answers follow its version and its environment variables."""
    arch = target.arch
    async_copy = _ask("is_async_copy_enabled", arch) or bool(triton.knobs.amd.use_async_copy)
    return {
        "async copy": async_copy,
        "ping-pong schedule": _ask("is_pingpong_schedule_enabled", arch, async_copy),
        "in-thread transpose": _ask("is_in_thread_transpose_enabled", arch),
        "co-execution scheduler": _ask("is_coexec_scheduler_enabled", arch),
        "expert scheduling": _ask("is_expert_scheduling_enabled", arch),
        "buffer ops within 2 GiB": bool(triton.knobs.amd.use_buffer_ops),
    }


def _ask(question: str, *args: Any) -> bool:
    """Calls one of the back end's predicates. A Triton that lacks the predicate lacks the feature."""
    answer = getattr(import_module("triton.backends.amd.compiler"), question, None)
    return bool(answer and answer(*args))


def _defaults(target: Target) -> Any:
    backend = make_backend(GPUTarget(target.backend, target.arch, target.warp_size))
    return backend.parse_options({"enable_fp_fusion": True})  # Triton 3.9 warns if it is left out
