"""What ran on our kernels, what was declined, and why, and what we have no kernel for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from tilewright.aten.unserved import is_unserved
from tilewright.runtime.device import DEVICES
from tilewright.runtime.module_calls import ModuleCalls, module_calls
from tilewright.runtime.override import OVERRIDES


@dataclass(frozen=True, repr=False)
class Report:
    ran: dict[str, int]  # calls by overload
    declined: dict[str, int]
    reasons: dict[str, dict[str, int]]  # declined calls by overload and reason
    compiles: int  # kernels compiled or read from the disk cache, but not those of a bundle or of `warm`
    modules: dict[str, ModuleCalls] = field(default_factory=dict)  # the patched ones that were called, by name
    unserved: dict[str, int] = field(default_factory=dict)  # calls by overload, under `count_unserved=True`

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"modules": {}, "unserved": {}} | state)  # an earlier release's pickle has neither

    def __repr__(self) -> str:
        ran, declined = sum(self.ran.values()), sum(self.declined.values())
        summary = f"Tilewright: {ran:,} calls ran, {declined:,} declined, {self.compiles:,} kernels compiled"
        fused, reasons = Counter[str](), dict[str, Counter[str]]()
        for calls in self.modules.values():
            fused[calls.type] += calls.fused
            reasons.setdefault(calls.type, Counter()).update(calls.reasons)
        operators = _table(("overload", "ran", "declined"), self.ran, self.reasons)
        modules = _table(("patched module", "fused", "stock"), fused, reasons)
        return "\n".join([summary, *operators, *modules, *_unserved_table(self.unserved)])


def _table(
    titles: tuple[str, str, str], ours: Mapping[str, int], reasons: Mapping[str, Mapping[str, int]]
) -> list[str]:
    others = Counter({name: sum(counts.values()) for name, counts in reasons.items()})
    if not (calls := Counter(ours) + others):
        return []
    width = max(len(titles[0]), *map(len, calls))
    lines = [f"{titles[0]:<{width}}  {titles[1]:>10}  {titles[2]:>10}  why"]
    for name in sorted(calls, key=lambda name: (-calls[name], name)):
        why = "; ".join(f"{reason} ({count:,})" for reason, count in reasons.get(name, {}).items())
        lines.append(f"{name:<{width}}  {ours.get(name, 0):>10,}  {others[name]:>10,}  {why}".rstrip())
    return lines


def _unserved_table(calls: Mapping[str, int]) -> list[str]:
    if not calls:
        return []
    rows = [(name, f"{calls[name]:,}") for name in sorted(calls, key=lambda name: (-calls[name], name))]
    rows.insert(0, ("unserved overload", "calls"))
    width = max(len(name) for name, _ in rows)
    return [f"{name:<{width}}  {count:>10}" for name, count in rows]


def report(reset: bool = False) -> Report:
    """The counts since the process started, or since the last `reset=True`. Printing it gives a table."""
    ran, unserved = Counter[str](), Counter[str]()
    reasons: dict[str, Counter[str]] = {}
    for override in list(OVERRIDES.values()):
        calls, declined = override.counts(reset)
        if calls:
            ran[override.op.name] += calls
        if declined and is_unserved(override.op):
            unserved[override.op.name] += sum(declined.values())
        elif declined:
            reasons.setdefault(override.op.name, Counter()).update(declined)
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
        modules=module_calls(reset),
        unserved=dict(unserved),
    )
