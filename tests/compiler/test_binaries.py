"""The store of binaries that a process shares with its compile workers."""

import pytest
import torch
from support.compiling import compiling_for_sm90

import tilewright as tw
from tilewright.compiler import binaries

pytestmark = pytest.mark.quick


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """Runs one call as a new process would, and returns how many binaries the store lacked."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compile_variant, compiled = binaries.compile_variant, []
    monkeypatch.setattr(binaries, "compile_variant", lambda *args: compiled.append(args) or compile_variant(*args))

    def run():
        compiled.clear()
        with compiling_for_sm90(), tw.enabled(device="cpu", include="neg"):
            torch.empty(8).neg()
        assert tw.report(reset=True).ran == {"neg": 1}
        return len(compiled)

    return run


def test_a_binary_is_kept_until_it_is_damaged_or_a_compiler_setting_changes(compiles, tmp_path, monkeypatch):
    assert (compiles(), compiles()) == (1, 0)
    for suffix in ("cubin", "json", "sha256"):
        (path,) = tmp_path.glob(f"tilewright/*.{suffix}")
        path.write_bytes(path.read_bytes()[:-9])
        assert (compiles(), compiles()) == (1, 0)
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    assert (compiles(), compiles()) == (1, 0)
