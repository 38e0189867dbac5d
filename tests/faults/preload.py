"""Work that each child would otherwise repeat. None of it may touch a GPU."""

import pytest  # noqa: F401
from triton.runtime.cache import triton_key

import tilewright.cli.main
import tilewright.cli.tune
import tilewright.moe
import tilewright.runtime.switch  # noqa: F401

triton_key()
