"""What surrounds any call: its policy, the memory beside its outputs, and its verdict."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

import tilewright as tw
from fuzzing.draw import Draw

_PINS: list[dict[str, Any]] = [{}, {"split_k": 2}, {"is_persistent": False}, {"is_persistent": True}, {"block_m": 64}]
_HOPPER_PINS: list[dict[str, Any]] = [{"block_n": 192}, {"block_m": 144}, {"stream_k": True}]


class Result(NamedTuple):
    ran: int  # calls that ran on our kernels and agreed
    fault: str | None = None


@contextmanager
def policy(d: Draw, accumulates: bool, multiplies_matrices: bool, trains: bool = False) -> Iterator[dict[str, Any]]:
    """Yields the switch's own settings."""

    def unusual(name: str, costly: bool = False) -> bool:
        return d.pick(name, (False, True), costly=costly, usually=0.8)

    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "Tilewright leaves")  # its planner or its compile failed
        if unusual("default float64", costly=not d.dtype().is_floating_point):
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float64)
        if unusual("deterministic"):
            stack.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True, warn_only=True)
        if multiplies_matrices:
            pins = _PINS + _HOPPER_PINS * (d.device == "cuda")
            stack.enter_context(tw.gemm.constraints(**d.pick("pins", pins, costly=True, usually=0.5)))
            if unusual("tf32", costly=True):
                matmul = torch.backends.cuda.matmul
                stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
                matmul.fp32_precision = "tf32"
        stack.enter_context(torch.backends.mkldnn.flags(False, allow_tf32=None))  # it refuses some valid calls
        stack.enter_context(torch.inference_mode(not trains and unusual("inference mode")))
        mode = "fast" if unusual("fast mode") else "all"
        yield {"mode": mode, "batch_invariant": unusual("batch invariant", accumulates), "device": d.device}


class Margins:
    """The memory around and between the elements that a call may write."""

    def __init__(self, written: list[Any]) -> None:
        self._written = [x for x in tree_leaves(written) if isinstance(x, torch.Tensor) and x.numel()]
        self._before = [_memory(x).clone() for x in self._written]

    def were_written(self) -> bool:
        changes = []
        for x, before in zip(self._written, self._before):
            changed = (_memory(x).view(torch.uint8) != before.view(torch.uint8)).view(-1, x.itemsize).any(1)
            for other in self._written:
                if other.untyped_storage()._cdata == x.untyped_storage()._cdata:
                    changed.as_strided(other.shape, other.stride(), other.storage_offset()).zero_()
            changes.append(changed)
        return bool(changes and torch.cat(changes).any())


def _memory(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)
