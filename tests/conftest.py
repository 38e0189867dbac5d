import pytest
import torch
from support import ON_GPU

import tilewright as tw


def pytest_addoption(parser):
    parser.addoption(
        "--every-sample", action="store_true", help="run every sample in every dtype, instead of a seeded share"
    )


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not ON_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def clean_slate():
    torch.manual_seed(0)
    tw.report(reset=True)
    yield
    tw.disable()
