"""Training with FP8 products: the operators, and the autograd functions that `patch` builds from them."""
