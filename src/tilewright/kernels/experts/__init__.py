"""The experts layer as plans: a sort, grouped products, and the row kernels between them."""
