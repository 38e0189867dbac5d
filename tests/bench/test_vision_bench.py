"""The vision benchmarks at tiny sizes, which also show that whole steps run on our kernels alone."""

import pytest
import torch
from support import DEVICE, ON_GPU, ours, standing_in

import tilewright as tw
from tilewright.bench import runner, vision_models, vision_operators
from tilewright.bench.vision_subjects import SUBJECTS, Setting
from tilewright.runtime.device import Device
from tilewright.targets.detection import interpreting
from tilewright.targets.vendors import VENDORS
from tilewright.tuning import timing

pytest.importorskip("transformers")


def rows(measure, *only):
    logged = []
    found = list(measure(runner.Bench("", "all", device=DEVICE, tiny=True, only=only, log=logged.append)))
    assert found and all(isinstance(row, runner.Row) and row.served for row in found), found
    return found, logged


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr(timing, "gpu_time", lambda call: 1.0)


def test_the_fifteen_cases_check_out(untimed, slow):
    drawn = () if ON_GPU else ("dropout", "randn_like", "multinomial")  # the CPU has another stream
    assert len(vision_operators.CASES) == 15
    rows(vision_operators.operators, *[name for name in vision_operators.CASES if name not in drawn])


def test_resnets_convolutions_check_out(untimed):
    assert len(set(vision_operators.RESNET_50)) == 23
    assert len(rows(vision_operators.convolutions, "7x7", "3x3/2, 128")[0]) == 4


def test_a_step_is_checked_and_timed(slow):
    rows(vision_models.steps, "ConvNeXt-T, channels last")


@pytest.mark.parametrize("name", ["ResNet-50", "ViT", "BERT", "UNet", "generate"])
def test_no_kernel_runs_but_ours(name, request):
    if name not in ("ResNet-50", "generate"):
        request.getfixturevalue("slow")
    (row,), logged = rows(vision_models.own_kernels, name)
    assert not [line for line in logged if "unserved" in line or "of others" in line]
    assert row.figures["launches of others' kernels"][1] == 0


@pytest.mark.skipif(ON_GPU, reason="the profiles are interpreted")
@pytest.mark.parametrize("vendor", sorted(VENDORS))
@pytest.mark.parametrize("name", ["ResNet-50", "ViT-B", "BERT-base", "UNet"])
def test_a_vendors_grid_declines_nothing(name, vendor, request):
    if (name, vendor) != ("ResNet-50", "ascend") and not request.config.getoption("--every-sample"):
        pytest.skip("it runs with --every-sample")
    training = SUBJECTS[name](Setting("cpu", tiny=True, dtype=torch.float32))
    with standing_in(Device(interpreting(VENDORS[vendor]))), ours():
        tw.report(reset=True)
        assert training.step().isfinite()
    assert tw.report().ran and "grid" not in str(tw.report().reasons)
