import copy
import io

import pytest
import torch
from support import DEVICE
from support.moe_models import our_kernels_ran

from tilewright.models.checkpoints.layers import PackedLinear
from tilewright.operators.packed_weight import PackedWeight

WEIGHTS = {
    "fp8": lambda: PackedWeight(torch.randn(16, 64).to(torch.float8_e4m3fn), torch.rand(16, 1)),
    "int4": lambda: PackedWeight(
        torch.randint(2**31, (16, 8)).int(), torch.rand(16, 2).half(), None, torch.randperm(64).int()
    ),
}


@pytest.fixture(params=WEIGHTS)
def layer(request):
    return PackedLinear(WEIGHTS[request.param](), torch.randn(16), torch.float32).to(DEVICE)


def test_a_cast_changes_only_the_bias_and_the_dtype_that_it_shows(layer):
    before = layer.packed.dequantize(torch.float64)
    torch.nn.Sequential(layer).bfloat16().half()
    assert (layer.weight.dtype, layer.bias.dtype) == (torch.float16, torch.float16)
    assert layer.packed.dequantize(torch.float64).equal(before)
    assert {x.device.type for x in layer.to("meta", torch.bfloat16).packed if x is not None} == {"meta"}


def test_its_weight_can_be_read(layer):
    weight, x = layer.packed.dequantize(torch.float32), torch.randn(3, 64, device=DEVICE)
    assert (layer.weight.shape, layer.weight.device) == (weight.shape, weight.device)
    assert not our_kernels_ran()
    torch.testing.assert_close(layer.weight.data[2:4].T.float() + 0, weight[2:4].T)
    torch.testing.assert_close(torch.tensor(layer.weight.tolist()), weight.cpu())
    with torch.inference_mode():
        torch.testing.assert_close(layer(x), x @ layer.weight.T + layer.bias, rtol=1e-4, atol=1e-4)
    assert our_kernels_ran()


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.data.add_(1),
        lambda layer: layer.weight[0].zero_(),
        lambda layer: torch.nn.init.zeros_(layer.weight),
        lambda layer: torch.ones(16, 64, device=DEVICE, out=layer.weight),
        lambda layer: setattr(layer.weight, "data", torch.ones(16, 64)),
        lambda layer: setattr(layer, "weight", torch.nn.Parameter(torch.ones(16, 64))),
    ],
)
def test_no_write_is_lost(layer, write):
    with pytest.raises(RuntimeError, match="packed weight is frozen"):
        write(layer)


def test_copies_and_pickles(layer):
    torch.save(layer, file := io.BytesIO())
    for twin in (copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert twin.packed.dequantize(torch.float32).equal(layer.packed.dequantize(torch.float32))
