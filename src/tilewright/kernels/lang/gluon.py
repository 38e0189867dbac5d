"""Gluon is experimental and slow to import, so a planner imports a kernel of it only once it has chosen that."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.core import GluonUnavailable


@contextmanager
def importing_gluon() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise GluonUnavailable(error) from error
