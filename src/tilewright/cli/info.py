"""`tilewright info`."""

from __future__ import annotations

import platform
from collections import Counter

import torch
import triton

from tilewright import __version__, targets
from tilewright.compiler import amd
from tilewright.core.dtypes import short_name
from tilewright.runtime import native
from tilewright.runtime.device import device_for, tuning_store
from tilewright.runtime.switch import ops
from tilewright.targets.detection import warn_of_mixed_triton


def show_info() -> None:
    warn_of_mixed_triton()
    facts = {
        **_targets(),
        "overloads": len(ops()),
        **versions(),
        "native module": f"{native.library_path()} ({'built' if native.is_built() else 'built on first use'})",
        "kernel cache": f"{triton.knobs.cache.dir} (Triton's own)",
        "tuning store": _tuning(),
    }
    for name, value in facts.items():
        print(f"{name:<14}{value}")


def show_target(name: str) -> None:
    target = targets.named(name)
    facts: dict[str, object] = {
        "target": target.name,
        "back end": f"{target.backend}, in Triton {triton.__version__}",
        "cores": target.cores,
        "warp size": target.warp_size,
        "most warps": target.max_warps,
        "largest grid": " x ".join(f"{side:,}" for side in target.max_grid),
        "shared memory": f"{target.shared_bytes:,} bytes",
        "missing dtypes": ", ".join(sorted(map(short_name, target.missing_dtypes))) or "none",
        "fp8 products": ", ".join(sorted(map(short_name, target.gemm.fp8_dtypes))) or "none",
    }
    if target.vendor == "amd":
        features = amd.scheduling_features(target)
        options = {name: ", ".join(map(repr, values)) for name, values in amd.allowed_values(target).items()}
    else:
        features = {"dependent launch": target.dependent_launch, "TMA": target.has_tma}
        options = {}
    facts |= {feature: "yes" if applies else "no" for feature, applies in features.items()} | options
    width = max(map(len, facts)) + 2
    for label, value in facts.items():
        print(f"{label:<{width}}{value}")


def versions() -> dict[str, str]:
    return {
        "tilewright": __version__,
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "python": platform.python_version(),
    }


def _tuning() -> str:
    store = tuning_store()
    entries, skipped = store.read()
    counts = Counter(str(entry.scope) for entry in entries)
    lines = [f"{store.folder} ({len(entries)} {'entry' if len(entries) == 1 else 'entries'})"]
    lines += [f"{count} for {scope}" for scope, count in counts.items()]
    lines += [f"skipped {problem}" for problem in skipped]
    return f"\n{'':<14}".join(lines)


def _targets() -> dict[str, str]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return {"target": "no accelerator; device='cpu' uses Triton's interpreter"}
    facts = {}
    for index in range(torch.accelerator.device_count()):
        device = device_for(accelerator.type, index)
        target, card = device.target, device.winners.scope.card or accelerator.type
        facts[f"target {accelerator.type}:{index} "] = (
            f"{target.name} ({card}), {target.cores} SMs, warps of {target.warp_size}, "
            f"{target.shared_bytes:,} bytes of shared memory"
        )
    return facts
