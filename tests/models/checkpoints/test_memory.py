"""Loading may take at most 1.15 times the memory that the model then holds."""

import weakref

import pytest
import torch
from support import DEVICE, ON_GPU
from support.quantised import save_quantised, small_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tilewright as tw

pytest.importorskip("transformers")


class Allocations(TorchDispatchMode):
    """The peak of the bytes in storages that operators made on the device. A mapped file is not among them."""

    def __init__(self):
        super().__init__()
        self.live = self.peak = 0

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        result = overload(*args, **kwargs or {})
        if not any(each.alias_info for each in overload._schema.returns):
            for x in tree_leaves(result):
                if isinstance(x, torch.Tensor) and x.device.type == DEVICE:
                    self.add(size := x.untyped_storage().nbytes())
                    weakref.finalize(x.untyped_storage(), self.add, -size)
        return result

    def add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


def assert_loads_within_the_bound(folder, **options):
    with Allocations() as allocations:
        model = tw.load(folder, device_map=DEVICE, **options)
    held = sum(x.nbytes for x in model.parameters() if ON_GPU or not x.requires_grad)
    assert held <= allocations.peak <= 1.15 * held


def larger_model(model_type):
    sizes = {"hidden_size": 512, "intermediate_size": 2048 if model_type == "llama" else 512, "num_hidden_layers": 8}
    return small_model(model_type, **sizes).bfloat16()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    larger_model("mixtral").save_pretrained(folder := tmp_path_factory.mktemp("plain"))
    return folder


@pytest.mark.parametrize("quantize", ["fp8", "int4", "nf4", "mxfp4"])
@pytest.mark.share(2)
def test_packing(quantize, plain):
    assert_loads_within_the_bound(plain, quantize=quantize)


@pytest.mark.parametrize("scheme", ["gptq, ordered", "awq"])
@pytest.mark.share(1)
def test_converting(scheme, tmp_path):
    assert_loads_within_the_bound(save_quantised(tmp_path, scheme, larger_model("llama"))[0])
