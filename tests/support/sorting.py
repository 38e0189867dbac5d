"""PyTorch's default sort of a long row is stable on a GPU, and on some CPUs is not."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch

from support import ON_GPU


def sorting_as_on_a_gpu():
    return nullcontext() if ON_GPU else mock.patch.object(torch, "sort", partial(torch.sort, stable=True))
