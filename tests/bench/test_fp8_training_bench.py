"""The FP8 training benchmark, on tiny models."""

import pytest
from support import DEVICE, current_device

from tilewright.bench.models import fp8_training
from tilewright.bench.runner import Bench, Row

pytestmark = pytest.mark.skipif(not current_device().target.gemm.fp8_dtypes, reason="needs FP8")


@pytest.mark.parametrize("name", ["Qwen3-MoE", "torchao", "loss"])
def test_each_row_can_be_measured_alone(name, slow):
    peers = [pytest.importorskip("torchao").__name__] if name == "torchao" else []
    (row,) = fp8_training.measure(Bench("fp8-training", peers=peers, device=DEVICE, tiny=True, only=[name]))
    assert isinstance(row, Row), row.error
    assert row.speedup > 0 and row.figures
