"""For the tests of your own kernels. It needs pytest, and no GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import pytest
import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewright import targets
from tilewright.aot import crosscompile
from tilewright.compat import tree_leaves, tree_map_only
from tilewright.core.spec import ALIGNMENT
from tilewright.custom.kernel_op.decorator import KernelOp
from tilewright.runtime.device import current_device

__all__ = ["check", "descriptor", "device", "needs_capability", "needs_gpu", "needs_vendor"]

_CAPABILITIES: dict[str, Callable[[targets.Target], bool]] = {
    "tma": lambda chip: chip.has_tma,
    "fp8": lambda chip: bool(chip.gemm.fp8_dtypes),
    "tf32": lambda chip: chip.gemm.has_tf32,
    "bfloat16": lambda chip: torch.bfloat16 not in chip.missing_dtypes,
    "float64": lambda chip: torch.float64 not in chip.missing_dtypes,
    "int64": lambda chip: torch.int64 not in chip.missing_dtypes,
}
# Each gives a tensor of the same values.
_LAYOUTS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "contiguous": lambda x: x.new_empty(x.shape).copy_(x),
    "transposed": lambda x: x.new_empty(x.shape[::-1]).permute(tuple(range(x.ndim))[::-1]).copy_(x),
    "strided": lambda x: x.new_zeros(*x.shape, 2)[..., 0].copy_(x),
    "unaligned": lambda x: x.new_zeros(x.numel() + 1)[1:].view(x.shape).copy_(x),
}


def _device() -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return (
        torch.device(accelerator.type, torch.accelerator.current_device_index()) if accelerator else torch.device("cpu")
    )


def _chip() -> targets.Target | None:
    device_type = _device().type
    return None if device_type == "cpu" else current_device(device_type).target


@pytest.fixture
def device() -> torch.device:
    """A fixture that gives the accelerator, or else the CPU. Import it into a test file or `conftest.py`."""
    return _device()


needs_gpu = pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
"""Skip a test unless there is an accelerator."""


def needs_vendor(vendor: str) -> pytest.MarkDecorator:
    """Skip a test unless the GPU is by `"nvidia"`, `"amd"` or another vendor that has a target."""
    chip = _chip()
    known = {"nvidia", "amd", *targets.VENDORS, *([chip.vendor] if chip else [])}
    if vendor not in known:
        raise ValueError(f"there is no vendor {vendor!r}; there are {', '.join(sorted(known))}")
    return pytest.mark.skipif(not (chip and chip.vendor == vendor), reason=f"needs a GPU by {vendor}")


def needs_capability(capability: str) -> pytest.MarkDecorator:
    """Skip a test unless a GPU has `"tma"`, `"fp8"`, `"tf32"`, `"bfloat16"`, `"float64"` or `"int64"`."""
    if capability not in _CAPABILITIES:
        raise ValueError(f"there is no capability {capability!r}; there are {', '.join(_CAPABILITIES)}")
    chip = _chip()
    return pytest.mark.skipif(not (chip and _CAPABILITIES[capability](chip)), reason=f"needs a GPU with {capability}")


def descriptor(tensor: torch.Tensor, block: Sequence[int]) -> TensorDescriptor:
    """Make a host-side descriptor of a whole tensor, in any supported Triton. An error names the rule that fails."""
    shape, strides = list(tensor.shape), list(tensor.stride())
    if not 1 <= len(shape) <= 5 or len(block) != len(shape) or 0 in shape:
        raise ValueError(f"a descriptor needs 1 to 5 sizes above 0 and a block side for each, not {shape} and {block}")
    if strides[-1] != 1 or any([stride * tensor.itemsize % ALIGNMENT for stride in strides[:-1]]):
        raise ValueError(f"a descriptor needs a last stride of 1 and others that are multiples of 16 bytes: {strides}")
    if tensor.data_ptr() % ALIGNMENT:
        raise ValueError("a descriptor needs a tensor that starts on a multiple of 16 bytes")
    if any([side < 1 or side & (side - 1) for side in block]) or block[-1] * tensor.itemsize < ALIGNMENT:
        raise ValueError(f"a block's sides must be powers of two, and the last at least 16 bytes, not {block}")
    return TensorDescriptor(tensor, shape, strides, list(block))


def check(
    op: Callable[..., Any],
    reference: Callable[..., Any],
    *examples: Any,
    layouts: Iterable[str] = tuple(_LAYOUTS),
    dtypes: Iterable[torch.dtype] | None = None,
    targets: Iterable[str] = ("sm90", "gfx942"),
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Assert that `op(*examples)` returns and writes what `reference(*examples)` does, and compiles for other chips.

    A failure names the layout, dtype or target. It also finds a write that `mutates` does not declare.

    Args:
        op: A function from `pointwise` or `kernel_op`.
        reference: The same computation in plain PyTorch.
        *examples: The arguments, which are not changed.
        layouts: Every tensor is given each in turn: `"contiguous"`, `"transposed"`, `"strided"` or `"unaligned"`.
        dtypes: The floating-point tensors are cast to each in turn. None keeps their own.
        targets: The chips to compile for, in each dtype and the first layout.
        rtol: As for `torch.testing.assert_close`.
        atol: As for `torch.testing.assert_close`.
    """
    layouts, chips = _listed(layouts), _listed(targets)
    casts = [None] if dtypes is None else _listed(dtypes)
    if not layouts or not casts or set(layouts) - _LAYOUTS.keys():
        raise ValueError(f"give at least one dtype, and layouts from {', '.join(_LAYOUTS)}; got {casts} and {layouts}")
    assert_close = partial(torch.testing.assert_close, rtol=rtol, atol=atol, equal_nan=True)
    for dtype in casts:
        for layout in layouts:
            with _saying(f"with {layout} tensors" + (f" in {dtype}" if dtype else "")), torch.no_grad():
                ours, theirs, before = (_copies(examples, layout, dtype) for _ in range(3))
                result, expected = op(*ours), reference(*theirs)
                if result is not None:
                    assert_close(result, expected)
                elif all(map(_is_unchanged, _tensors(theirs), _tensors(before))):
                    raise AssertionError("the op returned nothing, and the reference wrote nothing to compare with")
                assert_close(
                    _tensors(ours), _tensors(theirs), msg=lambda text: f"an argument differs afterwards: {text}"
                )
                if isinstance(op, KernelOp):
                    _assert_writes_are_declared(op, ours, before)
        for chip in chips:
            with _saying(f"for {chip}" + (f" in {dtype}" if dtype else "")):
                if not crosscompile.compile(op, *_copies(examples, layouts[0], dtype), target=chip, mode="all"):
                    raise AssertionError("the op launches no kernel")


def _assert_writes_are_declared(op: KernelOp, after: tuple[Any, ...], before: tuple[Any, ...]) -> None:
    declared = list(map(id, op._written(after, {})))
    for place, (now, then) in enumerate(zip(_tensors(after), _tensors(before))):
        if id(now) not in declared and not _is_unchanged(now, then):
            raise AssertionError(f"the op wrote to its tensor number {place + 1}, which is not in mutates=[...]")


def _copies(examples: tuple[Any, ...], layout: str, dtype: torch.dtype | None) -> tuple[Any, ...]:
    def copy(x: torch.Tensor) -> torch.Tensor:
        return _LAYOUTS[layout](x.detach().to(dtype) if dtype and x.is_floating_point() else x.detach())

    return tree_map_only(torch.Tensor, copy, examples)


def _tensors(values: tuple[Any, ...]) -> list[torch.Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


def _is_unchanged(now: torch.Tensor, then: torch.Tensor) -> bool:
    return bool(((now == then) | ((now != now) & (then != then))).all())


def _listed(values: Any) -> list[Any]:
    return [values] if isinstance(values, str | torch.dtype) else list(values)


@contextmanager
def _saying(circumstances: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This was {circumstances}.")
        raise
