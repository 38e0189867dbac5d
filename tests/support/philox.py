"""PyTorch's CUDA generator in Python integers, written as its kernels run: one thread at a time."""

import numpy as np
import torch


def philox(counter, key):
    """Philox4x32-10, from four words and two."""
    (a, b, c, d), (k0, k1) = counter, key
    for _ in range(10):
        (high_a, low_a), (high_c, low_c) = divmod(a * 0xD2511F53, 2**32), divmod(c * 0xCD9E8D57, 2**32)
        a, b, c, d = high_c ^ b ^ k0, low_c, high_a ^ d ^ k1, low_a
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return a, b, c, d


def words(count, seed, offset, threads):
    out = np.zeros(count + 4 * threads, np.uint32)
    for thread in range(threads):
        counter = (thread << 64) + offset // 4
        for index in range(thread, count, 4 * threads):
            drawn = philox([(counter >> shift) % 2**32 for shift in (0, 32, 64, 96)], divmod(seed, 2**32)[::-1])
            out[index : index + 4 * threads : threads] = drawn
            counter += 1
    return out[:count]


def exponential(words):
    uniform = words.astype(np.float32) * np.float32(2**-32) + np.float32(2**-33)
    return torch.from_numpy(np.where(uniform >= np.float32(1 - 2**-24), np.float32(2**-24), -np.log(uniform)))


class OffsetGenerator:
    """The methods of a CUDA generator that a CPU one lacks."""

    def __init__(self, seed, offset=0):
        self.seed, self.offset = seed, offset

    def initial_seed(self):
        return self.seed

    def get_offset(self):
        return self.offset

    def set_offset(self, offset):
        self.offset = offset
