"""Each maker's layout of a packed weight, read into a `PackedWeight` and written back. None imports transformers."""
