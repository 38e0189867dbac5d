"""What ran on our kernels, what was declined, and why."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from tilewright.runtime import readiness
from tilewright.runtime.device import DEVICES
from tilewright.runtime.override import OVERRIDES


@dataclass(frozen=True, repr=False)
class Report:
    ran: dict[str, int]  # calls by overload
    declined: dict[str, int]
    reasons: dict[str, dict[str, int]]  # declined calls by overload and reason
    compiles: int  # kernels compiled or read from the disk cache, but not those of a bundle or of `warm`

    def __repr__(self) -> str:
        ran, declined = sum(self.ran.values()), sum(self.declined.values())
        summary = f"Tilewright: {ran:,} calls ran, {declined:,} declined, {self.compiles:,} kernels compiled"
        calls = Counter(self.ran) + Counter(self.declined)
        if not calls:
            return summary
        width = max(len("overload"), *map(len, calls))
        lines = [summary, f"{'overload':<{width}}  {'ran':>10}  {'declined':>10}  why"]
        for name in sorted(calls, key=lambda name: (-calls[name], name)):
            why = "; ".join(f"{reason} ({count:,})" for reason, count in self.reasons.get(name, {}).items())
            counts = f"{self.ran.get(name, 0):>10,}  {self.declined.get(name, 0):>10,}"
            lines.append(f"{name:<{width}}  {counts}  {why}".rstrip())
        return "\n".join(lines)


def report(reset: bool = False) -> Report:
    """The counts since the process started, or since the last `reset=True`. Printing it gives a table."""
    ran: Counter[str] = Counter()
    reasons: dict[str, Counter[str]] = {}
    for override in list(OVERRIDES.values()):
        calls, declined = override.counts(reset)
        if calls:
            ran[override.op.name] += calls
        if declined:
            reasons.setdefault(override.op.name, Counter()).update(declined)
    if deferred := readiness.deferred_modules(reset):
        reasons["patched modules"] = deferred
    devices = list(DEVICES.values())
    compiles = sum(device.compiles for device in devices)
    if reset:
        for device in devices:
            device.compiles = 0
    return Report(
        ran=dict(ran),
        declined={name: counts.total() for name, counts in reasons.items()},
        reasons={name: dict(counts) for name, counts in reasons.items()},
        compiles=compiles,
    )
