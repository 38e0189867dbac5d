import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tilewright.runtime import native


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CXX", raising=False)


def _use_compiler(tmp_path, monkeypatch, body):
    script = tmp_path / "compiler.py"
    script.write_text(f"import pathlib, sys, time\noutput = pathlib.Path(sys.argv[-1])\n{body}")
    monkeypatch.setenv("CXX", f"{sys.executable} {script}")


def test_a_missing_compiler_is_named_with_the_fix(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(RuntimeError, match=r"needs a C\+\+ compiler.*apt-get install g\+\+"):
        native.build()
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match="CXX names 'no-such-compiler'"):
        native.build()


def test_a_failed_build_shows_why_and_leaves_no_library(tmp_path, monkeypatch):
    _use_compiler(tmp_path, monkeypatch, "output.write_text('half'); sys.exit('unknown option -std=c++20')")
    with pytest.raises(RuntimeError, match="unknown option"):
        native.build()
    assert not list((tmp_path / "cache").rglob("*.so"))


def test_racing_builds_compile_once(tmp_path, monkeypatch):
    log = tmp_path / "log"
    _use_compiler(
        tmp_path, monkeypatch, f"open({str(log)!r}, 'a').write('x'); time.sleep(0.2); output.write_text('ok')"
    )
    with ThreadPoolExecutor(4) as threads:
        libraries = list(threads.map(lambda _: native.build().read_bytes()[:2], range(4)))
    assert (libraries, log.read_text()) == ([b"ok"] * 4, "x")


def test_an_unusable_cache_folder_is_named(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", os.devnull)
    with pytest.raises(RuntimeError, match="Set TILEWRIGHT_CACHE_DIR"):
        native.build()
