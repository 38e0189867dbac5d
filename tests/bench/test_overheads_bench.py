import subprocess
import sys

from support import DEVICE, DryDevice, current_device, standing_in

import tilewright as tw
from tilewright.bench import overheads, runner


def test_a_short_run_reaches_each_template_and_keeps_no_device_memory(monkeypatch):
    monkeypatch.setattr(overheads, "_WIDTHS", range(16, 416, 16))
    with standing_in(DryDevice(current_device().target)):
        row = overheads.long_run(runner.Bench("endurance", "all", device=DEVICE), rows=1)
    assert row.name == "1,000 calls over 100 shapes"
    assert tw.report().ran.keys() == {"add.Tensor", "sum.dim_IntList", "_softmax", "mm"}
    assert min(tw.report().ran.values()) >= 250
    before, after = row.figures["GPU bytes allocated: before, and after"]
    assert before == after


def test_the_import_cannot_initialise_cuda():
    """It does not so much as import torch or Triton, or open the driver."""
    script = "import sys, tilewright; print({'torch', 'triton', 'ctypes'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
