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
    """What `report` returns.

    Attributes:
        ran: The calls that ran on our kernels, by overload.
        declined: The calls that were left to PyTorch, by overload.
        reasons: The declined calls, by overload and then by reason.
        compiles: The kernels that this process needed for the first time. Those read from Triton's disk cache count,
            and those from a bundle or built by `warm` do not.
        modules: `(type, fused, stock, reasons)` for each patched module that was called, by name. A call is stock if
            any part of it ran the model's own code. Calls inside a compiled or replayed graph are not counted, and
            nor are those with nothing to fuse.
        unserved: Under `count_unserved=True`, the calls of device kernels that Tilewright has no operator for. A
            kernel that a vendor reaches through a catch-all fallback is not seen.
    """

    ran: dict[str, int]
    declined: dict[str, int]
    reasons: dict[str, dict[str, int]]
    compiles: int
    modules: dict[str, ModuleCalls] = field(default_factory=dict)
    unserved: dict[str, int] = field(default_factory=dict)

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
    """Count what ran on Tilewright's kernels and what did not. Printing the result gives a table.

    A kernel that fails to compile counts as a decline, with one `RuntimeWarning` for its overload. Later calls try
    again if the cause may pass, as a full disk may. If loading a kernel runs out of GPU memory, the call raises
    `torch.OutOfMemoryError`, and the next one tries again.

    Args:
        reset: Start counting from zero after this report.

    Example:
        ```python
        x, z = torch.ones(4, device=device), torch.ones(4, device=device, dtype=torch.complex64)
        with tw.enabled(device=device):
            tw.report(reset=True)
            x * 2, z * z

        assert tw.report().ran == {"mul.Tensor": 1}
        assert tw.report().reasons == {"mul.Tensor": {"complex64 is not served": 1}}
        ```
    """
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
