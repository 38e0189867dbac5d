"""The row template: an operator measures each row, then maps its elements."""

from tilewright.kernels.rows.tiling import RowOperator, launch

__all__ = ["RowOperator", "launch"]
