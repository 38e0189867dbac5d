"""cumsum and cumprod. Inputs are small whole numbers or powers of two, so every order of operations is exact."""

from dataclasses import replace

import pytest
import torch
from support import DEVICE, DryDevice, current_device, ours, randn, run_ours, served, standing_in, tensor, with_target
from support.compare import assert_agrees

from tilewright.compiler.build import compile_variant
from tilewright.compiler.variant import Variant
from tilewright.core import dtypes
from tilewright.targets import GFX942, SM90

scans = pytest.mark.parametrize("scan", [torch.cumsum, torch.cumprod], ids=lambda scan: scan.__name__)


def _terms(scan, *shape):
    if scan is torch.cumsum:
        return torch.randint(-4, 5, shape, device=DEVICE).float()
    signs = torch.randint(0, 2, shape, device=DEVICE) * 2.0 - 1
    return signs * (1 + (torch.rand(shape, device=DEVICE) < 20 / signs.numel()))


def _launches(target, function, **settings):
    with standing_in(DryDevice(target)) as device, ours(**settings):
        function()
    return device.launches


LAYOUTS = {
    "rows": lambda make: make(5, 3, 37),
    "vectors": lambda make: make(2, 8, 16),
    "permuted": lambda make: make(4, 6, 10).permute(2, 0, 1),
    "sliced": lambda make: make(4, 7, 21)[1:, ::2, 1::3],
    "expanded": lambda make: make(3, 1, 4).expand(3, 5, 4),
    "several blocks": lambda make: make(2, 4500).unsqueeze(0)[..., 1:],
    "empty": lambda make: make(2, 1, 3)[:, :0],
}


@scans
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_dimension(scan, layout):
    x = LAYOUTS[layout](lambda *shape: _terms(scan, *shape))
    for dim in (-1,) if layout == "several blocks" else (0, 1, -1):
        assert_agrees(served(scan, x, dim), scan(x, dim))


@scans
@pytest.mark.parametrize(("shape", "dim", "launches"), [((2, 20001), 1, 2), ((300, 24), 0, 2), ((230, 128), 0, 3)])
def test_few_long_lines_are_cut(scan, shape, dim, launches):
    x, target = _terms(scan, *shape), replace(current_device().target, cores=4)
    assert len(_launches(target, lambda: scan(x, dim))) == launches
    expected = scan(x, dim)
    with with_target(target):
        assert_agrees(served(scan, x, dim), expected)
        assert_agrees(served(getattr(x, f"{scan.__name__}_"), dim), expected)


@scans
@pytest.mark.parametrize("dtype", sorted(dtypes.ALL, key=str), ids=str)
def test_dtypes(scan, dtype):
    x = tensor([[1, 2, 1, 3, 2], [2, 1, 0, 1, 4]]).to(dtype)
    for asked in (None, torch.bfloat16, torch.int8):
        assert_agrees(served(scan, x, 1, dtype=asked), scan(x, 1, dtype=asked))


def test_terms_are_cast_first_and_halves_accumulate_in_float32():
    assert served(torch.cumsum, tensor([0.75, 0.75, 1.5]), 0, dtype=torch.int32).tolist() == [0, 0, 1]
    ones = torch.ones(2, 5000, dtype=torch.bfloat16, device=DEVICE)
    assert torch.equal(served(torch.cumsum, ones, 1), ones.float().cumsum(1).bfloat16())


@scans
def test_scalars_outputs_and_nonfinite_values(scan):
    assert_agrees(served(scan, tensor(3), -1), scan(tensor(3), -1))
    x = tensor([[1, torch.inf, 2, -torch.inf, 1], [2, 0, torch.nan, 1, 1]])
    assert_agrees(served(scan, x, 1), scan(x, 1))
    for make in (lambda: randn(0), lambda: randn(5, 4, dtype=torch.float64).T[::2]):
        assert_agrees(served(scan, x, 1, out=make()), scan(x, 1, out=make()))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.cumsum(2),
        lambda x: x.cumsum_(0, dtype=torch.float64),
        lambda x: torch.cumprod(x, 0, dtype=torch.float64, out=x.clone()),
    ],
)
def test_pytorch_raises_for_bad_input(call):
    with pytest.raises((IndexError, RuntimeError)) as stock:
        call(randn(2, 3))
    with pytest.raises(stock.type):
        run_ours(call, randn(2, 3))


def test_offsets_past_32_bits():
    x = torch.empty(2**31 + 8, dtype=torch.int8, device=DEVICE).as_strided((3, 4), (2**30, 1))
    x.copy_(torch.arange(12).view(3, 4))
    for dim in (0, 1):
        assert_agrees(served(torch.cumsum, x, dim), x.contiguous().cumsum(dim))


def test_declines():
    line = torch.zeros(2**22 + 1, device=DEVICE)
    assert not _launches(SM90, lambda: line.cumsum(0), mode="fast")
    assert _launches(SM90, lambda: line.cumsum(0))


@pytest.mark.parametrize("target", [SM90, GFX942], ids=lambda target: target.name)
def test_kernels_compile_and_read_vectors(target):
    rows, columns = randn(600, 2048), randn(4096, 128, dtype=torch.bfloat16)
    for call in (lambda: rows.cumsum(1), lambda: columns.cumprod(0)):
        first, *others = (compile_variant(Variant(launch), target) for launch in _launches(target, call))
        assert "ld.global.v4" in first.asm["ptx"] if target is SM90 else "load_dwordx4" in first.asm["amdgcn"]
        assert all(kernel.kernel.startswith(b"\x7fELF") for kernel in others)


def test_a_product_overflows_only_if_a_prefix_does():
    x = torch.tensor([1024, 1 / 1024], device=DEVICE).repeat(2**17)
    assert served(x.cumprod, 0)[-2:].tolist() == [1024, 1]
