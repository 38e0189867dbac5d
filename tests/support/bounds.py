"""An interpreted device on which a load or store outside a launch's own tensors raises."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
from triton.runtime import interpreter

from support import standing_in
from tilewright.compiler.interpreter.run import interpret
from tilewright.compiler.variant import Variant
from tilewright.core import Descriptor, Multiple, Scalar, Spec
from tilewright.kernels.hints import reach
from tilewright.runtime import native
from tilewright.runtime.device import Device
from tilewright.targets import interpreting


def _words(value):
    """For each of a launch's words, the Spec that it points to, or None."""
    match value:
        case Spec():
            yield value
        case Descriptor():
            yield from (value.base, *[None] * 2 * len(value.block))
        case Multiple():
            yield from _words(value.value)
        case Scalar() | int():
            yield None
        case tuple():
            for item in value:
                yield from _words(item)


class _BoundedDevice(Device):
    def launcher(self, launch):
        variant, specs = Variant(launch), list(_words(launch.args))

        def run(grid, words):
            addresses = np.frombuffer(words, np.uint64).tolist()
            spans = [(at, at + (reach(x) + 1) * x.dtype.itemsize) for at, x in zip(addresses, specs) if x and x.numel]
            real = interpreter._interpreter

            def check(pointers, mask):
                used = np.asarray(pointers)[np.asarray(mask, bool)]
                if not np.any([(used >= begin) & (used < end) for begin, end in spans], 0).all():
                    raise IndexError(f"{launch.kernel.__name__} reaches outside its tensors")

            class Checked:
                def __getattr__(self, name):
                    return getattr(real, name)

                def load(self, pointers, mask, *rest):
                    check(pointers, mask)
                    return real.load(pointers, mask, *rest)

                def store(self, pointers, values, mask):
                    check(pointers, mask)
                    return real.store(pointers, values, mask)

            with patch.object(interpreter, "_interpreter", Checked()):
                interpret(variant, grid, words)

        return native.load().python_launcher(run)


@contextmanager
def bounds_checked(target):
    """For CPU tensors, with the target's tiles."""
    with standing_in(_BoundedDevice(interpreting(target)), ("cpu", -1)):
        yield
