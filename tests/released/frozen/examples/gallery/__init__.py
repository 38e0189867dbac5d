"""Small kernels, one for each style of writing and launching them. `cases` pairs each with a reference."""
