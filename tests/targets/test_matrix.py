"""A share of scripts/target_matrix.py, and that it notices what it should."""

import os
import random
import sys
from dataclasses import replace

import pytest
import target_matrix as matrix
from support.compiling import spills_on_later_tritons

from tilewright.compiler import parallel

# Other tests compile every kernel for sm90 and gfx942.
OTHER_TARGETS = [name for name in matrix.TARGETS if name not in ("sm90", "gfx942")]
UNTUNED = [name for name in matrix.CASES if name in matrix.ATEN or not matrix.OWN[name].tuned]
SHARE = [
    *[("4096 cubed", name) for name in matrix.TARGETS if name != "gfx950"],
    pytest.param("4096 cubed", "gfx950", marks=spills_on_later_tritons),
    *zip(random.Random(0).sample(UNTUNED, len(OTHER_TARGETS)), OTHER_TARGETS),
    ("lora", "sm90"),
    ("log-probabilities", "sm90"),
    ("attention, dropout", "sm90"),
    ("256 cubed", "sm120"),
    ("gated product", "sm89"),
    ("fp8", "gfx950"),
    ("fp8", "sm89"),
    ("experts, training", "sm86"),
    ("experts, block fp8, T=4096", "gfx1100"),
]


@pytest.mark.parametrize(("case", "target"), SHARE)
@pytest.mark.share(12)
def test_a_share(case, target, request):
    if target == "sm75" and "attention" in case:  # with no matrix instruction, it is slow to compile
        request.getfixturevalue("slow")
    ((_, cell),) = matrix.check_all([(case, target)], jobs=1)
    lacks_fp8 = case.startswith("fp8 product") and not matrix.TARGETS[target].gemm.fp8_dtypes
    assert (cell.kernels or cell.limit or lacks_fp8) and not cell.failures


def test_no_kernel_is_left_out(monkeypatch):
    assert not matrix.missing_kernels()
    monkeypatch.setattr(matrix, "CASES", ["sort"])
    missing = {name.rpartition(".")[2] for name in matrix.missing_kernels()}
    assert {"gemm", "tilewright_gather", "tilewright_scan_segments"} <= missing
    assert not {"tilewright_radix_sort_lines", "locate"} & missing


def test_a_profile_shows_which_kernels_are_ours():
    """A template's `repr` names each of its binaries."""
    kernels = [getattr(sys.modules[function.__module__], function.__name__) for function in matrix.entry_points()]
    assert [each.__name__ for each in kernels if not (each._repr or each.__name__.startswith("tilewright_"))] == []


def test_the_command_fails_for_a_spill_a_missing_instruction_or_a_crash(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["target_matrix.py", "--targets", "gfx942", "--cases", "4096 cubed", "--jobs=1"])
    monkeypatch.setattr(matrix, "missing_kernels", list)
    assert matrix.main() == 0
    assert "4096 cubed       1" in capsys.readouterr().out
    describe = parallel.describe
    monkeypatch.setattr(parallel, "describe", lambda *args: replace(describe(*args), spills=3, matrix_instruction=None))
    assert matrix.main() == 1
    table = capsys.readouterr().out
    assert "4096 cubed    FAIL" in table and "spills 3 words" in table and "has no matrix instruction" in table
    monkeypatch.setattr(parallel, "describe", lambda *args: os._exit(1))
    assert matrix.main() == 1 and "its process died" in capsys.readouterr().out
