"""The vision benchmarks at tiny sizes, which also show that whole steps run on our kernels alone."""

import pytest
import torch
from support import DEVICE, ON_GPU, ours, standing_in

import tilewright as tw
from tilewright.bench import runner
from tilewright.bench.models import vision as vision_models
from tilewright.bench.models.jobs import padded_batch
from tilewright.bench.models.subjects import LLAMA
from tilewright.bench.models.vision_subjects import SUBJECTS, Setting
from tilewright.bench.operators import vision as vision_operators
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


def sampled_logits():
    model = LLAMA.build("cpu", tiny=True).float().eval()
    options = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "max_new_tokens": 2, "pad_token_id": 0}
    inputs = padded_batch([4, 3], model.config.vocab_size, left=True)
    return lambda: model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True).logits[-1]


@pytest.mark.skipif(ON_GPU, reason="the profiles are interpreted")
@pytest.mark.parametrize("vendor", sorted(VENDORS))
@pytest.mark.parametrize("name", ["ResNet-50", "ViT-B", "BERT-base", "UNet", "generate"])
def test_a_vendors_grid_declines_nothing(name, vendor, request):
    if (name, vendor) != ("ResNet-50", "ascend") and not request.config.getoption("--every-sample"):
        pytest.skip("it runs with --every-sample")
    job = sampled_logits() if name == "generate" else SUBJECTS[name](Setting("cpu", True, torch.float32)).step
    with standing_in(Device(interpreting(VENDORS[vendor]))), ours():
        tw.report(reset=True)
        assert job().isfinite().all()
    assert tw.report().ran and "grid" not in str(tw.report().reasons)
