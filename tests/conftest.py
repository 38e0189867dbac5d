import gc
import os
import tempfile
from collections import defaultdict
from pathlib import Path
from random import Random
from unittest import mock

import pytest
import torch
from support import ON_GPU
from triton import knobs

import tilewright as tw
from tilewright.compiler.binaries import Binary
from tilewright.runtime import native

# PyTorch's CPU results are our references, and oneDNN's depend on the instruction set: with AVX-512, gelu(inf) is NaN.
torch.backends.mkldnn.enabled = False

_SLOW = "slow: runs on a GPU, or with --every-sample"


def pytest_addoption(parser):
    parser.addoption(
        "--every-sample", action="store_true", help="run every sample in every dtype, instead of a seeded share"
    )


def pytest_configure(config):
    """The tests and their children get an empty tuning store, and still share the built native module."""
    built = native.cache_folder().absolute() / "native"
    built.mkdir(parents=True, exist_ok=True)
    cache = tempfile.TemporaryDirectory(prefix="tilewright-tests-")
    config.add_cleanup(cache.cleanup)
    Path(cache.name, "native").symlink_to(built)
    os.environ["TILEWRIGHT_CACHE_DIR"] = cache.name
    os.environ["TILEWRIGHT_COMPILE_WORKERS"] = "0"  # the suite already keeps every core busy


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """Imports make millions of lasting objects, which the garbage collector would visit again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        session.config.add_cleanup(gc.unfreeze)  # or Triton reports leaks at exit


def pytest_collection_modifyitems(config, items):
    if ON_GPU:
        return
    shared = defaultdict(list)
    for item in items:
        if "gpu" in item.keywords:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif (mark := item.get_closest_marker("share")) and not config.getoption("--every-sample"):
            shared[item.function, *mark.args].append(item)
    for (_, count), cases in shared.items():
        for item in sorted(cases, key=lambda case: Random(case.name).random())[count:]:
            item.add_marker(pytest.mark.skip(reason=_SLOW))


@pytest.fixture(autouse=True)
def clean_slate():
    (torch if ON_GPU else torch.default_generator).manual_seed(0)  # for each absent device, torch formats the stack
    native.load().set_audit(True)  # every use of a general plan is compared with the exact plan
    tw.report(reset=True)
    yield
    tw.disable()


@pytest.fixture(autouse=True, scope="session")
def nothing_is_warmed_in_the_shared_cache():
    """The tests count compiles, which must not depend on what the developer has warmed."""
    shared, is_warmed = knobs.cache.dir, Binary.is_warmed
    with mock.patch.object(Binary, "is_warmed", lambda binary: knobs.cache.dir != shared and is_warmed(binary)):
        yield


@pytest.fixture
def slow(request):
    if not (ON_GPU or request.config.getoption("--every-sample")):
        pytest.skip(_SLOW)
