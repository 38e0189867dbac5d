"""Makes the operands of FP8 products: e4m3 values, with a scale for each 128 of K."""
