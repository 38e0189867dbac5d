"""Counts each patched module's fused and stock calls, for the report."""

from __future__ import annotations

import threading
from collections import Counter
from typing import Any, NamedTuple

from torch.compiler import is_dynamo_compiling

NO_FUSED_PART = "its forward took a path that has no fused part"
NOTHING_TO_FUSE = ""  # such a call is neither fused nor stock

Counts = Counter[str | None]  # calls by the reason that they ran stock code. None is for those that did not
_counts: dict[tuple[str, str], Counts] = {}  # by a module's name and its class's. They outlive the module


class ModuleCalls(NamedTuple):
    """A call is stock if any part of it that has a fused form ran the module's own code."""

    type: str
    fused: int
    stock: int
    reasons: dict[str, int]


class _Outcome(threading.local):
    """That of the innermost patched forward which this thread is running."""

    reason: str | None = NO_FUSED_PART


class _Verifying:
    verification: Any = None  # set inside `tilewright.verify`
    own_draws = 0  # of random numbers that the stock code would not have drawn


outcome, verifying = _Outcome(), _Verifying()


def note_fused() -> None:
    if not is_dynamo_compiling() and (outcome.reason is NO_FUSED_PART or outcome.reason is NOTHING_TO_FUSE):
        outcome.reason = None


def note_nothing_to_fuse() -> None:
    if not is_dynamo_compiling() and outcome.reason is NO_FUSED_PART:
        outcome.reason = NOTHING_TO_FUSE


def note_stock(part: str, reason: str) -> None:
    if not is_dynamo_compiling():
        outcome.reason = f"{part}: {reason}"


def counts_for(name: str, type_name: str) -> Counts:
    return _counts.setdefault((name, type_name), Counter())


def module_calls(reset: bool) -> dict[str, ModuleCalls]:
    """Modules of one name and class, in different models, are counted together."""
    found = {}
    for (name, type_name), live in list(_counts.items()):
        counts = live.copy()
        del counts[NOTHING_TO_FUSE]
        if counts:
            reasons = {reason: count for reason, count in counts.items() if reason}
            key = f"{name} ({type_name})" if name in found else name
            found[key] = ModuleCalls(type_name, counts[None], sum(reasons.values()), reasons)
        if reset:
            live.clear()
    return found
