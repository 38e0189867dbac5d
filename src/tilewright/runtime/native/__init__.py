"""Builds the native module against the installed torch on first use, and loads it."""

from __future__ import annotations

import atexit
import hashlib
import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import platformdirs
import torch
from filelock import FileLock

from tilewright.core.locks import fork_safe_lock

_SOURCES = Path(__file__).parent
_MODULE = "tilewright_core"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# Without per-operator headers, PyTorch's Python bindings bring in the declaration of every operator.
_FLAGS = ("-std=c++20", "-O2", "-DNDEBUG", "-DAT_PER_OPERATOR_HEADERS", "-fPIC", "-shared", "-fvisibility=hidden")
# These only shorten the build: GCC then optimises on every CPU core, and collects no garbage while it parses.
_GCC_FLAGS = ("-flto=auto", "--param=lto-min-partition=4000", "--param=ggc-min-heapsize=1500000")

_lock = fork_safe_lock()
_module: Any = None
_background: tuple[threading.Thread, Future[Path]] | None = None
_exiting = threading.Event()  # the end of the main thread is no sign of this, since a server's threads go on after it
atexit.register(_exiting.set)


def load() -> Any:
    """The native module, whose `dtypes` lists torch's dtypes in the order of their codes."""
    global _module
    if _module is None:
        with _lock:
            if _module is None:
                _module = _import(build())
    return _module


def build_in_background() -> Future[Path]:
    """Starts `build` in a thread, unless one is at it. If Python exits first, the future never finishes."""
    global _background
    if _background is None or not _background[0].is_alive():
        future: Future[Path] = Future()
        _background = threading.Thread(target=_build_into, args=[future], daemon=True), future
        _background[0].start()
    return _background[1]


def _build_into(future: Future[Path]) -> None:
    try:
        finish = partial(future.set_result, build())
    except Exception as error:  # `warm` would otherwise wait for ever
        finish = partial(future.set_exception, error)
    if not _exiting.is_set():
        finish()


def is_built() -> bool:
    return is_loaded() or _is_intact(library_path())


def is_loaded() -> bool:
    return _module is not None


def cache_folder() -> Path:
    return Path(os.environ.get("TILEWRIGHT_CACHE_DIR") or platformdirs.user_cache_dir("tilewright"))


def library_path() -> Path:
    """Where the build for this torch, Python and source is, or will be."""
    digest = hashlib.sha256(repr((torch.version.git_version, sysconfig.get_config_var("SOABI"), _FLAGS)).encode())
    for source in sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")]):
        digest.update(source.read_bytes())
    return cache_folder() / "native" / f"torch-{torch.__version__}-{digest.hexdigest()[:16]}" / f"{_MODULE}.so"


def build() -> Path:
    """Processes that race share one build, one that is killed leaves no library, and a damaged library is rebuilt."""
    library = library_path()
    if _is_intact(library):
        return library
    command = _compile_command()
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if not _is_intact(library):
                for abandoned in library.parent.glob("tmp*"):
                    shutil.rmtree(abandoned, ignore_errors=True)
                _compile(command, library)
    except OSError as error:
        raise RuntimeError(
            f"Tilewright cannot build its native module in {library.parent}: {error}. "
            "Set TILEWRIGHT_CACHE_DIR to a folder that you can write to."
        ) from error
    return library


def _is_intact(library: Path) -> bool:
    """We append a checksum, which the loader ignores, because loading a truncated library kills the process."""
    try:
        content = library.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest() == content[-_CHECKSUM_BYTES:]


def _compile_command() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    candidates = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
    compiler = next((words for words in candidates if shutil.which(words[0])), None)
    if compiler is None:
        cause = f"CXX names {chosen[0]!r}, which was not found" if chosen else "none is on PATH"
        raise RuntimeError(
            f"Tilewright needs a C++ compiler to build its native module, and {cause}. "
            "Install g++ 11 or newer (on Debian or Ubuntu: apt-get install g++), or set CXX to your compiler."
        )
    python_headers = Path(sysconfig.get_paths()["include"])
    if not (python_headers / "Python.h").exists():
        raise RuntimeError(
            f"Tilewright needs Python's headers to build its native module, and {python_headers} has no Python.h. "
            "Install them (on Debian or Ubuntu: apt-get install python3-dev)."
        )
    torch_folder = Path(torch.__file__).parent
    return [
        *compiler,
        *_FLAGS,
        *(_GCC_FLAGS if _is_gcc(compiler[0]) else ()),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *("-isystem", str(torch_folder / "include"), "-isystem", str(python_headers)),
        str(_SOURCES / "module.cpp"),
        *(f"-L{torch_folder / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"),
    ]


def _is_gcc(program: str) -> bool:
    """`c++` is a link to one compiler or another."""
    name = Path(shutil.which(program) or program).resolve().name
    return "g++" in name and "clang" not in name


def _compile(command: list[str], library: Path) -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print("Tilewright is building its native module, once for this torch version...", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="tmp", dir=library.parent) as folder:
        unfinished = Path(folder) / library.name
        returncode, output = _run_compiler([*command, "-o", str(unfinished)], folder)
        if returncode != 0:
            raise RuntimeError(
                f"Tilewright's native module did not build with {command[0]}. It needs C++20 (g++ 11 or newer, which "
                f"CXX chooses) and room in {cache_folder()} (which TILEWRIGHT_CACHE_DIR chooses).\n"
                f"{output[-4000:]}"
            )
        with unfinished.open("r+b") as file:
            file.write(hashlib.sha256(file.read()).digest())
        unfinished.replace(library)


def _run_compiler(command: list[str], scratch: str) -> tuple[int, str]:
    """It runs in a process group of its own, which is killed if Python exits first."""
    owner, starting, compiler = os.getpid(), threading.Lock(), None

    def kill() -> None:
        if os.getpid() == owner:
            with starting:  # the compiler is already running when Popen returns, and Python may exit in between
                if compiler is not None and compiler.poll() is None:
                    os.killpg(compiler.pid, signal.SIGKILL)

    with starting:
        atexit.register(kill)
        atexit.register(_exiting.set)  # this runs before `kill`, so that the killed build is not reported as failed
        compiler = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env=os.environ | {"TMPDIR": scratch},
            process_group=0,
        )
    with compiler:
        try:
            output = compiler.communicate()[0]
        finally:
            atexit.unregister(kill)
            kill()
    return compiler.returncode, output


def _import(library: Path) -> Any:
    spec = importlib.util.spec_from_file_location(_MODULE, library)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise RuntimeError(
            f"Tilewright's native module does not load: {error}. Delete {library} to rebuild it, or if its file system "
            "runs no code, set TILEWRIGHT_CACHE_DIR to another."
        ) from error
    return module
