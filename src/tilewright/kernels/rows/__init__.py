"""The row template: an operator reduces each row to statistics, then maps the row's elements with them."""

from tilewright.kernels.rows.tiling import RowOperator, launch
