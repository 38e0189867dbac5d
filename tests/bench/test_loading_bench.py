import pytest
from support import DEVICE

from tilewright.bench.models import loading
from tilewright.bench.runner import Bench, Row

pytest.importorskip("transformers")


def test_each_format_gets_its_rows(slow):
    rows = list(loading.measure(Bench("loading", device=DEVICE, tiny=True)))
    assert [row for row in rows if not isinstance(row, Row)] == []
    assert len({row.name for row in rows}) == 10
