"""A patched model's entry to transformers' continuous batching, which chooses between our manager and stock's.

`generate_batch` and `transformers serve` both start here. The rest is imported on first use.
"""

from __future__ import annotations

from typing import Any

import torch

from tilewright.runtime.module_calls import counts_for

KEPT_MANAGER = "_cached_continuous_batching_manager"


@torch.no_grad()
def init_continuous_batching(
    model: Any, generation_config: Any = None, continuous_batching_config: Any = None, workload_hints: Any = None
) -> Any:
    if getattr(model, KEPT_MANAGER, None) is None:
        from tilewright.models.generation.paged_manager import paged_manager

        found = paged_manager(model, generation_config, continuous_batching_config, workload_hints)
        reason = found if isinstance(found, str) else None
        counts_for("continuous batching", "ContinuousBatchingManager")[reason] += 1
        if reason is None:
            return found
    return type(model).init_continuous_batching(model, generation_config, continuous_batching_config, workload_hints)


def release_manager(model: Any) -> None:
    """transformers can keep a manager on the model. Ours holds graphs, and cannot run an unpatched model."""
    if getattr(vars(model).get(KEPT_MANAGER), "needs_patch", False):
        model.destroy_cached_continuous_batching_manager()
