"""The native module's folder, Triton's cache and the tuning store: shared, interrupted, read-only, full and damaged."""

import shlex
import shutil
from functools import partial

import pytest
from faults import scenes
from support import faults
from support.faults import Child

from tilewright.runtime import native
from tilewright.runtime.formats.store import Store

SERVED = ([2, 4], {"add.Tensor": 1}, None)
DAMAGE = {
    "emptied": lambda content: b"",
    "cut short": lambda content: content[: len(content) // 2],
    "zeroed inside": lambda content: content[:16] + bytes(len(content[16:-16])) + content[16:][-16:],
}


@pytest.fixture(scope="module")
def fake_driver(tmp_path_factory):
    return faults.build_fake_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def cache(tmp_path, monkeypatch, request):
    """An empty one. The compiler counts its runs and then, but for --every-sample, copies the library at hand."""
    real = request.config.getoption("--every-sample")
    make = 'c++ "$@"' if real else f'for output; do :; done; cp {shlex.quote(str(native.build()))} "$output"'
    (tmp_path / "compiler").write_text(f'echo >> "$(dirname "$0")/builds"\n{make} && eval "$AFTER_BUILD"')
    monkeypatch.setenv("CXX", shlex.join(["sh", str(tmp_path / "compiler")]))
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache"


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    native.build()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "kernels"))
    (tmp_path / "kernels").mkdir()
    return tmp_path / "kernels"


@pytest.fixture
def shapes(tmp_path, monkeypatch):
    """A list of two products, beside an empty store and a built core."""
    library = native.build()
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    shutil.copytree(library.parent, native.library_path().parent)
    (tmp_path / "tuning").mkdir()
    (tmp_path / "shapes.csv").write_text("8,16,16\n8,16,32\n")
    return tmp_path / "shapes.csv"


def _builds(cache):
    return len((cache.parent / "builds").read_text())


def _make_read_only(folder):
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o555)


def _launched(outcome):
    (binary,), stock_result, warnings = outcome
    assert binary.startswith(b"\x7fELF") and (stock_result, warnings) == (None, [])
    return binary


def test_eight_processes_on_empty_caches(kernels, cache, fake_driver):
    barrier = faults.Barrier(8)
    children = [Child(scenes.negate, fake_driver, None, barrier) for _ in range(8)]
    assert len({len(_launched(child.result())) for child in children}) == 1
    assert _builds(cache) == 1


def test_a_killed_build_blocks_nobody_and_is_swept_up(cache):
    assert Child(scenes.add, AFTER_BUILD="kill -9 $PPID").exit_code() == -9
    assert not native.library_path().exists()
    assert Child(scenes.add).result() == SERVED
    assert {path.suffix for path in native.library_path().parent.iterdir()} <= {".so", ".lock"}


@pytest.mark.parametrize("fault", [faults.obey_permissions, faults.fill_the_disk], ids=["read-only", "full"])
def test_a_core_that_cannot_be_written_leaves_pytorch_as_it_was(cache, fault):
    if fault is faults.obey_permissions:
        _make_read_only(cache)
    result, ran, error = Child(scenes.add, fault).result()
    assert (result, ran) == ([2, 4], {}) and str(cache) in error and "TILEWRIGHT_CACHE_DIR" in error
    assert not list(cache.rglob("*.so"))


def test_a_damaged_core_is_built_again(cache):
    library = native.build()
    for builds, damage in enumerate(DAMAGE.values(), 2):
        library.write_bytes(damage(library.read_bytes()))
        assert Child(scenes.add).result() == SERVED and _builds(cache) == builds


def test_warm_caches_may_be_read_only(kernels, cache, fake_driver):
    binary = _launched(Child(scenes.negate, fake_driver).result())
    _make_read_only(cache), _make_read_only(kernels)
    assert Child(scenes.add, faults.obey_permissions).result() == SERVED
    assert _launched(Child(scenes.negate, fake_driver, faults.obey_permissions).result()) == binary


def test_a_killed_compile_is_done_again(kernels, fake_driver):
    for suffix in (".cubin", ".json"):
        assert Child(scenes.negate, fake_driver, partial(scenes.die_before_storing, suffix)).exit_code() == -9
    _launched(Child(scenes.negate, fake_driver).result())


@pytest.mark.parametrize("fault", [faults.obey_permissions, faults.fill_the_disk], ids=["read-only", "full"])
def test_a_kernel_that_cannot_be_written_is_left_to_pytorch(kernels, fake_driver, fault):
    if fault is faults.obey_permissions:
        _make_read_only(kernels)
    binaries, result, (warning,) = Child(scenes.negate, fake_driver, fault).result()
    assert (binaries, result) == ([], [-1, -2]) and str(kernels) in warning and "TRITON_CACHE_DIR" in warning


def test_a_killed_cross_compile_leaves_no_workers(kernels):
    assert Child(scenes.die_while_workers_compile).exit_code() == -9


def test_a_damaged_kernel_is_compiled_again(kernels, fake_driver):
    size = len(_launched(Child(scenes.negate, fake_driver).result()))
    for pattern, damage in [
        ("*.cubin", DAMAGE["zeroed inside"]),
        ("[!_]*.json", lambda content: content.replace(b'"num_warps": ', b'"num_warps": 1')),
        ("__grp__*.json", DAMAGE["cut short"]),
    ]:
        shutil.rmtree(kernels / "tilewright")  # our own store, which lies in front of Triton's entries
        (path,) = kernels.rglob(pattern)
        path.write_bytes(damaged := damage(path.read_bytes()))
        assert len(binary := _launched(Child(scenes.negate, fake_driver).result())) == size
        assert damaged not in (binary, path.read_bytes())
    _launched(Child(scenes.negate, fake_driver, scenes.forbid_compiles).result())


@pytest.fixture
def with_workers(slow, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_COMPILE_WORKERS", "2")


def test_processes_and_their_workers_share_empty_caches(kernels, fake_driver, with_workers):
    waiting = [Child(scenes.negate, fake_driver) for _ in range(2)]
    others = [Child(scenes.negate_without_waiting, fake_driver) for _ in range(2)]
    assert len({_launched(child.result()) for child in waiting}) == 1
    assert [child.result() for child in others] == [({"neg": 1}, [])] * 2


@pytest.mark.parametrize("fault", [faults.obey_permissions, faults.fill_the_disk], ids=["read-only", "full"])
def test_no_call_awaits_workers_that_cannot_write(kernels, fake_driver, fault, with_workers):
    if fault is faults.obey_permissions:
        _make_read_only(kernels)
    ran, warnings = Child(scenes.negate_without_waiting, fake_driver, fault).result()
    assert not ran and "TRITON_CACHE_DIR" in warnings[-1]


@pytest.mark.parametrize("damage", DAMAGE)
def test_workers_build_a_damaged_kernel_again(kernels, fake_driver, damage, with_workers):
    binary = _launched(Child(scenes.negate, fake_driver).result())
    for path in kernels.rglob("*.cubin"):
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert Child(scenes.negate_without_waiting, fake_driver).result() == ({"neg": 1}, [])
    assert len(_launched(Child(scenes.negate, fake_driver, scenes.forbid_compiles).result())) == len(binary)


def test_a_fork_has_workers_of_its_own(kernels, fake_driver, with_workers):
    assert Child(scenes.fork_while_workers_compile, fake_driver).result() == (0, {"neg": 1})


def test_a_killed_tune_keeps_its_winners_and_carries_on(shapes):
    assert Child(scenes.tune, shapes, scenes.die_at_the_second_winner).exit_code() == -9
    code, output = Child(scenes.tune, shapes).result()
    assert code == 0 and "Already tuned: 1 of 2" in output
    entries, skipped = Store(shapes.with_name("tuning")).read()
    assert ([entry.winner.problem.k for entry in entries], skipped) == ([16, 32], [])


@pytest.mark.parametrize("fault", [faults.obey_permissions, faults.fill_the_disk], ids=["read-only", "full"])
def test_a_store_that_cannot_be_written_is_named(shapes, fault):
    store = shapes.with_name("tuning")
    if fault is faults.obey_permissions:
        _make_read_only(store)
    code, output = Child(scenes.tune, shapes, fault).result()
    assert code == 1 and str(store) in output and "TILEWRIGHT_CACHE_DIR" in output
    assert not [path for path in store.rglob("*") if path.is_file()]
