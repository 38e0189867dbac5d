"""PyTorch's fallback for negated views pops a result that a writing operator does not return, and can abort."""

import pytest
from faults import scenes
from support.faults import Child


@pytest.mark.parametrize("way", ["directly", "switched on", "in inference mode", "exported"])
def test_a_kernel_op_writes_to_a_negated_view(way):
    assert Child(scenes.add_ten_to_a_negated_view, way).result() == [-9j, -8j]
