"""Compiles a variant for any target. No GPU is needed."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend

from tilewright.compiler.fingerprint import fingerprint
from tilewright.compiler.lock import LANGUAGE_LOCK
from tilewright.compiler.variant import TRITON_DTYPES, Argument, Variant
from tilewright.compiler.waiting_wrapper import with_wait
from tilewright.compiler.workarounds.disk_cache import checked_cache
from tilewright.compiler.workarounds.nested_tuples import keeping_nested_constants
from tilewright.compiler.workarounds.repeated_waits import drop_repeated_waits
from tilewright.compiler.workarounds.scattered_lanes import refuse_scattered_lanes
from tilewright.compiler.workarounds.target_info import answering_for
from tilewright.targets import Target
from tilewright.targets.target import REGISTERS_PER_SM

# Each back end takes those that it knows. PyTorch's kernels fuse multiply-adds and keep subnormals.
_OPTIONS = {"enable_fp_fusion": True, "enable_reflect_ftz": False, "sanitize_overflow": False}


class ExceedsSharedMemory(RuntimeError):
    """Or Blackwell's tensor memory. In either case a smaller tile may fit."""


def compile_variant(variant: Variant, target: Target) -> CompiledKernel:
    """Goes through Triton's disk cache."""
    with LANGUAGE_LOCK, answering_for(_triton_target(target)), keeping_nested_constants(), checked_cache():
        options = _options(variant, target)
        kernel = triton.compile(_entry_source(variant, target), target=_triton_target(target), options=options)
    if kernel.metadata.shared > target.shared_bytes:
        raise ExceedsSharedMemory(
            f"{kernel.name} needs {kernel.metadata.shared} bytes of shared memory, "
            f"and {target.name} has {target.shared_bytes}"
        )
    columns = 576 if target.arch == 107 else 512  # of an SM's tensor memory
    if (needed := getattr(kernel.metadata, "tmem_size", None) or 0) > columns:
        raise ExceedsSharedMemory(
            f"{kernel.name} needs {needed} columns of tensor memory, and {target.name} has {columns}"
        )
    if not variant.foreign:
        refuse_scattered_lanes(kernel.name, kernel.asm.get("ttgir", ""))
    # Only a pipelined kernel waits for matrix instructions.
    if target.backend == "cuda" and "num_stages" in variant.options and not variant.foreign:
        backend = make_backend(_triton_target(target))
        with LANGUAGE_LOCK, checked_cache():
            drop_repeated_waits(kernel, backend, backend.parse_options(options))
    return kernel


def run_front_end(variant: Variant, target: Target) -> None:
    """Checks the kernel's types and runs its compile-time code, in a few milliseconds."""
    with LANGUAGE_LOCK, answering_for(_triton_target(target)), keeping_nested_constants():
        backend = make_backend(_triton_target(target))
        options = backend.parse_options(dict(_OPTIONS))
        context = ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        code_generators = backend.get_codegen_implementation(options)
        _entry_source(variant, target).make_ir(
            backend.target, options, code_generators, backend.get_module_map(), context
        )


def binary_key(variant: Variant, target: Target) -> str:
    """Names the binary that `compile_variant` would give, alike in every process that has the same Triton."""
    with LANGUAGE_LOCK:
        source = _entry_source(variant, target)
        chip = (target.backend, target.arch, target.warp_size)
        return fingerprint(chip, source.fn, source.signature, source.constants, source.attrs, _options(variant, target))


def load_variant(variant: Variant, target: Target, metadata: Path, binary: Path) -> CompiledKernel:
    """Loads a kernel that `compile_variant` built on another machine."""
    with LANGUAGE_LOCK:
        return CompiledKernel(
            _entry_source(variant, target), {file.name: str(file) for file in (metadata, binary)}, binary.stem
        )


def _options(variant: Variant, target: Target) -> dict[str, Any]:
    # Only a kernel declared with `triton.jit(debug=True)` keeps its device assertions.
    options: dict[str, Any] = {} if variant.foreign else {**_OPTIONS, "debug": bool(variant.kernel.debug)}
    options |= {**variant.options, "num_warps": variant.num_warps, "launch_pdl": _is_dependent(variant, target)}
    if "maxnreg" in options and not variant.foreign:  # ptxas obeys a value too large to launch with
        options["maxnreg"] = min(options["maxnreg"], REGISTERS_PER_SM // (variant.num_warps * target.warp_size))
    return options


def _triton_target(target: Target) -> GPUTarget:
    nominal = target.nominal_warp_size
    return GPUTarget(target.backend, target.arch, target.warp_size if nominal is None else nominal)


def _source(variant: Variant, target: Target) -> ASTSource:
    is_gluon = variant.kernel.is_gluon()
    types = variant.map(partial(_type_name, is_gluon=is_gluon), lambda _: "constexpr")
    constants, attributes = {}, {}
    for path, leaf in variant.leaves():
        if isinstance(leaf, Argument):
            attributes[path] = _attributes(leaf, target)
        else:
            constants[path] = leaf.value
    source = import_module("triton.experimental.gluon._runtime").GluonASTSource if is_gluon else ASTSource
    return source(variant.kernel, dict(zip(variant.kernel.arg_names, types, strict=True)), constants, attributes)


def _entry_source(variant: Variant, target: Target) -> ASTSource:
    source = _source(variant, target)
    return with_wait(source) if variant.foreign and _is_dependent(variant, target) else source


def _is_dependent(variant: Variant, target: Target) -> bool:
    """A user's kernel is given a wait if it can be inlined in plain Triton. One of ours has its own."""
    if not variant.foreign:
        return variant.waits
    return target.dependent_launch and not variant.kernel.noinline and not variant.kernel.is_gluon()


def _type_name(argument: Argument, is_gluon: bool) -> str:
    dtype = TRITON_DTYPES[argument.dtype]
    name = dtype.name if dtype.is_floating() else f"{'i' if dtype.is_int_signed() else 'u'}{dtype.int_bitwidth}"
    if argument.block and is_gluon:  # the type has the block's layout in shared memory
        layouts = import_module("triton.experimental.gluon.language").NVMMASharedLayout
        layout = argument.layout or repr(layouts.get_default_for(list(argument.block), dtype))
        return f"tensordesc<{name}{list(argument.block)},{layout}>"
    if argument.block:
        return f"tensordesc<{name}{list(argument.block)}>"
    return f"*{name}" if argument.pointer else name


def _attributes(argument: Argument, target: Target) -> list[list[Any]]:
    attributes: list[list[Any]] = []
    if argument.divisor > 1:
        attributes.append(["tt.divisibility", argument.divisor])
    if argument.small_storage and target.backend == "hip":  # allows buffer loads and stores
        attributes.append(["tt.pointer_range", 32])
    return attributes
