"""Promotion, casting to `out=` and result strides of every pointwise overload. Only plans are made."""

import itertools
import random

import pytest
import torch
from support import DEVICE, DryDevice, current_device, ours, standing_in
from support.calls import POINTWISE, calls, invoke, out_count, outcome, tensor_arguments
from support.compare import assert_same_layout

from tilewright.core import dtypes
from tilewright.runtime import switch

DTYPES = sorted(dtypes.ALL, key=str)
LAYOUTS = [
    lambda ones: ones(4, 6),
    lambda ones: ones(6, 4).t(),
    lambda ones: ones(6, 8).t()[::2],
    lambda ones: ones(6),
    lambda ones: ones(4, 1),
    lambda ones: ones(4, 6, 2).permute(2, 0, 1),
    lambda ones: ones(2, 4, 6, 2).permute(0, 3, 1, 2),
    lambda ones: ones(()),
    lambda ones: ones((), device="cpu"),
]


def _tensor(dtype, layout):
    return layout(lambda *shape, device=DEVICE: torch.ones(*shape, dtype=dtype, device=device))


def _cases(name, count):
    generator = random.Random(name)
    for _ in range(count):
        usual_dtype, usual_layout = generator.choice([*DTYPES, torch.float32]), generator.choice(LAYOUTS[:-1])

        def draw(usual_dtype=usual_dtype, usual_layout=usual_layout):
            dtype = usual_dtype if generator.random() < 0.6 else generator.choice(DTYPES)
            return _tensor(dtype, usual_layout if generator.random() < 0.6 else generator.choice(LAYOUTS))

        tensors = [draw() for _ in tensor_arguments(name)]
        number = generator.choice([2, 2.5, True, -1, 300, 1e6, 1e40])
        outs = [draw() if generator.random() < 0.5 else draw().new_empty(0) for _ in range(out_count(name))]
        if name == "frexp.Tensor_out":
            outs[1] = outs[1].int()
        if any(x.device.type == DEVICE for x in itertools.chain(tensors, outs)):
            yield generator.choice(calls(name, tensors, number)), outs


def _describe(values):
    return [(x.dtype, x.shape, x.stride(), x.device.type) if isinstance(x, torch.Tensor) else x for x in values]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", POINTWISE)
@torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)  # its gelu_backward cannot broadcast
def test_errors_dtypes_and_strides(name, request):
    failures, ran = [], 0
    cases = list(_cases(name, 400 if request.config.getoption("--every-sample") else 100))
    ready = [invoke(name, arguments, outs) for arguments, outs in cases]
    results = []
    with standing_in(DryDevice(current_device().target)), ours(include=[name if "." in name else f"{name}.default"]):
        (override,) = switch._installed
        for call in ready:
            results.append((outcome(call), override.counts(True)[0]))  # True resets them
    for (arguments, outs), (result, served) in zip(cases, results, strict=True):
        if served:
            ran += 1
            stock = outcome(invoke(name, arguments, outs))
            try:
                assert not isinstance(stock, Exception), f"PyTorch raises {str(stock)[:90]}"
                assert_same_layout(result, stock)
            except AssertionError as error:
                failures.append(f"{_describe(arguments.values())} {_describe(outs)}: {error}")
    assert not failures, f"{len(failures)} of {ran}\n" + "\n".join(failures[:3])
    assert ran
