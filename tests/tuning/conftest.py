import pytest

from tilewright.runtime import native
from tilewright.runtime.device import DEVICES, tuning_store


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch, restart):
    """An empty one, for this process and its children, which still share the built native module."""
    native.load()
    cache = tmp_path / "cache"
    cache.mkdir()
    (cache / "native").symlink_to((native.cache_folder() / "native").absolute())
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(cache))
    restart()
    return tuning_store()


@pytest.fixture
def restart():
    """A function that forgets the plans and the loaded winners, as a new process would."""
    devices = dict(DEVICES)

    def forget():
        DEVICES.clear()
        native.load().clear_plans()

    yield forget
    forget()
    DEVICES.update(devices)
