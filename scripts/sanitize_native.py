"""Builds the native module with AddressSanitizer and ThreadSanitizer, and runs its tests on the fake driver.

It needs g++'s libasan and libtsan, and no GPU. The first report ends the run.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path

from tilewright.runtime import native

_ROOT = Path(__file__).parent.parent
_TESTS = (
    "tests/runtime/test_native_launch.py",
    "tests/runtime/test_plan_cache.py",
    "tests/runtime/test_general_plans.py",
    "tests/runtime/test_stages.py",
    "tests/aten/test_distributions.py",
    "tests/verification/test_verify.py",
)
# Python and PyTorch are not instrumented: they free nothing at exit, and their atomics cannot be seen.
_SANITIZERS = {
    "address": ("libasan.so", {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=1"}),
    "thread": ("libtsan.so", {"TSAN_OPTIONS": "halt_on_error=1:ignore_noninstrumented_modules=1"}),
}
# The compilers that the tests start are not under test.
_PYTEST = "import os, sys, pytest; del os.environ['LD_PRELOAD']; sys.exit(pytest.main(sys.argv[1:]))"


def run(sanitizer: str, caches: Path) -> bool:
    runtime, options = _SANITIZERS[sanitizer]
    os.environ["CXX"] = f"g++ -fsanitize={sanitizer} -g1 -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS"
    os.environ["TILEWRIGHT_CACHE_DIR"] = str(caches / sanitizer)
    print(f"Building with -fsanitize={sanitizer}", flush=True)
    native.build()
    # A sanitizer must load first, and must find the C++ runtime then to follow exceptions.
    preload = " ".join(map(_library, (runtime, "libstdc++.so")))
    environment = {**os.environ, **options, "LD_PRELOAD": preload, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    # A report ends the process, and so would be lost if pytest captured it.
    command = [sys.executable, "-c", _PYTEST, "-qx", "--capture=sys", *_TESTS, "-k", "not command"]
    return subprocess.run(command, cwd=_ROOT, env=environment, check=False).returncode == 0


def _library(name: str) -> str:
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=_SANITIZERS)
    only, folder = parser.parse_args().only, native.cache_folder().absolute() / "sanitized"
    failed = [name for name in _SANITIZERS if only in (None, name) and not run(name, folder)]
    print(f"Failed under -fsanitize={','.join(failed)}" if failed else "No sanitizer report")
    sys.exit(bool(failed))
