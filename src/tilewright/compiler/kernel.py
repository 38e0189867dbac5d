"""A compiled kernel as plain data, with its use of registers and shared memory."""

from __future__ import annotations

import json
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import triton

from tilewright.core import cdiv
from tilewright.targets import Target
from tilewright.targets.target import REGISTERS_PER_SM

_STAGES = ("ttir", "ttgir", "llir", "ptx", "cubin", "amdgcn", "hsaco")
_MATRIX_INSTRUCTION = re.compile(
    r"^\s*(?:@\S+\s+)?((?:wgmma\.mma_async|mma\.sync|tcgen05\.mma|v_mfma|v_wmma)[\w.:]*)", re.MULTILINE
)
_NVIDIA_RESERVED_SHARED_BYTES = 1024  # for each program
_NVIDIA_RESIDENT = {80: (64, 32), 86: (48, 16), 90: (64, 32), 100: (64, 32)}  # warps and programs on one SM
_NVIDIA_USUAL_RESIDENT = (48, 24)
_AMD_SIMDS = 4  # of a compute unit or, with waves of 32, of a workgroup processor, which is two of them


@dataclass(frozen=True)
class Kernel:
    name: str
    stages: dict[str, str | bytes] = field(repr=False)  # in the compiler's order; only the last is bytes
    binary: bytes = field(repr=False)
    shared_bytes: int
    registers: int  # of one thread
    spills: int  # 32-bit words of one thread
    occupancy: float  # an estimate of the share of an SM's warp slots that it can fill
    matrix_instruction: str | None  # the most frequent one
    _metadata: str = field(repr=False)  # Triton's, as JSON


def describe(compiled: Any, target: Target) -> Kernel:
    stages = {stage: compiled.asm[stage] for stage in _STAGES if stage in compiled.asm}
    assembly = compiled.asm["ptx" if target.backend == "cuda" else "amdgcn"]
    registers, spills, occupancy = (_nvidia_usage if target.backend == "cuda" else _amd_usage)(compiled, target)
    instructions = Counter(_MATRIX_INSTRUCTION.findall(assembly))
    return Kernel(
        name=compiled.name,
        stages=stages,
        binary=compiled.kernel,
        shared_bytes=compiled.metadata.shared,
        registers=registers,
        spills=spills,
        occupancy=occupancy,
        matrix_instruction=max(instructions, key=instructions.__getitem__, default=None),
        _metadata=metadata_json(compiled),
    )


def metadata_json(compiled: Any) -> str:
    """As `load_variant` reads it."""
    return json.dumps(compiled.metadata._asdict(), default=vars)


def _nvidia_usage(compiled: Any, target: Target) -> tuple[int, int, float]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.kernel)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, warps = _number_after("REG:", usage), compiled.metadata.num_warps
    warp_slots, program_slots = _NVIDIA_RESIDENT.get(int(target.arch), _NVIDIA_USUAL_RESIDENT)
    allotted = cdiv(max(registers, 1), 8) * 8
    reserved = _NVIDIA_RESERVED_SHARED_BYTES
    programs = min(
        program_slots,
        warp_slots // warps,
        REGISTERS_PER_SM // (allotted * target.warp_size * warps),
        (target.shared_bytes + reserved) // (compiled.metadata.shared + reserved),
    )
    return registers, _number_after("STACK:", usage) // 4, programs * warps / warp_slots


def _amd_usage(compiled: Any, target: Target) -> tuple[int, int, float]:
    assembly, warps = compiled.asm["amdgcn"], compiled.metadata.num_warps
    slots_in_a_simd, units = (8, 1) if target.warp_size == 64 else (16, 2)
    # LLVM's figure is waves on a SIMD, by registers. It cannot see shared memory, which is sized at launch.
    programs = min(
        min(_number_after("; Occupancy:", assembly), slots_in_a_simd) * _AMD_SIMDS // warps,
        units * target.shared_bytes // max(compiled.metadata.shared, 1),
    )
    occupancy = programs * warps / (slots_in_a_simd * _AMD_SIMDS)
    return _number_after(".vgpr_count:", assembly), _number_after(".vgpr_spill_count:", assembly), occupancy


def _number_after(label: str, text: str) -> int:
    if not (found := re.search(re.escape(label) + r"\s*(\d+)", text)):
        raise RuntimeError(f"Triton {triton.__version__} does not report {label!r} for a kernel")
    return int(found[1])
