"""The benchmark of packed linear layers, with its timer replaced."""

from support import DEVICE

import tilewright as tw
from tilewright.bench.operators import packed_products
from tilewright.bench.runner import Bench


def test_a_row_checks_the_packed_product_and_takes_the_faster_baseline(monkeypatch):
    monkeypatch.setattr(packed_products.timing, "gpu_times_in_turns", lambda calls, turns: [3.0, 2.0, 1.0])
    tw.report(reset=True)
    rows = list(packed_products.measure(Bench("packed-products", device=DEVICE, tiny=True, only=["o_proj, 32"])))
    assert [row.speedup for row in rows] == [2] * 4
    assert all(error <= 2 * plain for plain, error in [row.figures["error"] for row in rows])
    assert tw.report().ran["tilewright::packed_product"] == 4
