"""A dry run of a vision model makes the calls that a GPU would."""

import pytest
import torch
from torch import nn

from tilewright.aot import dry_run
from tilewright.core import Policy
from tilewright.targets import SM90


@pytest.mark.parametrize("mode", ["fast", "all"])
def test_channels_stay_last_and_the_fused_operators_are_called(mode):
    with torch.device("meta"):
        model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.Dropout(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1))
        x = torch.empty(2, 8, 10, 10, memory_format=torch.channels_last)

    @torch.enable_grad()
    def step():
        y = model(x)
        y.backward(torch.empty_like(y))

    calls = {call.op: call for call in dry_run.calls_of(step, SM90, Policy(mode))}
    forward = ["cudnn_batch_norm", "native_dropout", "max_pool2d_with_indices"]
    for name in [*forward, *[f"{name}_backward" for name in forward]]:
        assert calls[name].args[0].strides[1] == 1, name
