"""Gluon is experimental and slow to import, so a planner imports a kernel of it only once it has chosen that."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tilewright.targets import Target


class GluonUnavailable(Exception):
    """A planner chose a kernel that this Triton cannot import. It is asked again, for the portable one."""


@contextmanager
def importing_gluon() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise GluonUnavailable(error) from error


def without_gluon(target: Target, cause: object) -> Target:
    """Warns, and returns the target for which planners choose only portable kernels."""
    warnings.warn(f"Tilewright takes its portable kernels, since one in Gluon failed: {cause}", RuntimeWarning, 2)
    return replace(target, has_warpgroups=False)
