import pytest
from support import DEVICE

from tilewright.bench import continuous_batching, runner


def test_both_sides_serve_the_requests_when_small(slow):
    pytest.importorskip("transformers")
    (row,) = continuous_batching.measure(runner.Bench("continuous-batching", device=DEVICE, tiny=True))
    assert isinstance(row, runner.Row), row.error
    assert min(row.figures["output tokens/s"]) > 0
