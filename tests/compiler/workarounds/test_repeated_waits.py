from types import SimpleNamespace

from tilewright.compiler.workarounds.disk_cache import checked_cache
from tilewright.compiler.workarounds.repeated_waits import drop_repeated_waits

WAIT = "\twgmma.wait_group.sync.aligned 0;\n"


def test_a_kernel_is_assembled_again_once_unless_its_cache_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assembled = []
    backend = SimpleNamespace(
        make_cubin=lambda ptx, *_: assembled.append(ptx) or ptx.encode(), target=SimpleNamespace(arch=90)
    )

    def binary():
        kernel = SimpleNamespace(asm={"ptx": WAIT * 3}, hash="ab")
        with checked_cache():
            drop_repeated_waits(kernel, backend, None)
        return kernel.kernel.decode()

    assert (binary(), binary(), len(assembled)) == (WAIT, WAIT, 1)
    next(tmp_path.rglob("without*.cubin")).write_bytes(b"")
    assert (binary(), len(assembled)) == (WAIT, 2)
