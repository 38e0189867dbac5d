"""Mixture of experts: the router, the sort by expert, the experts layer, and packed weights.

None needs `tw.enable()`. `route` and `experts` do not wait for the device, so a CUDA graph can capture them, and they
compile with `fullgraph=True` for a dynamic token count. In shapes, T counts tokens, E experts and K the experts of one
token; H is the hidden size and I the intermediate size. A slot is one token's choice of one expert.
"""

from __future__ import annotations

from os import PathLike
from typing import Any

from tilewright.operators.moe.experts import experts
from tilewright.operators.moe.packed import MXFP4, BlockFP8
from tilewright.operators.moe.parallel_experts import parallel_experts
from tilewright.operators.moe.route import route
from tilewright.operators.moe.sort import Routing, sort

__all__ = ["MXFP4", "BlockFP8", "Routing", "experts", "load_gpt_oss", "parallel_experts", "route", "sort"]


def load_gpt_oss(name_or_path: str | PathLike[str], **options: Any) -> Any:
    """Load a transformers model from a gpt-oss MXFP4 checkpoint, with its experts frozen and still packed.

    It fetches no kernels from the Hub. The routers, the attention and any adapters can be trained, but not the experts'
    biases. `save_pretrained` writes the original format, which transformers loads without Tilewright.

    Args:
        name_or_path: A name on the Hub, or a folder.
        **options: Those of `from_pretrained`, such as `dtype` and `device_map`.
    """
    from tilewright.models.checkpoints.gpt_oss import load  # transformers is optional

    return load(name_or_path, **options)
