"""Decides which weights stay packed, and checks them all before any is read."""

from __future__ import annotations

import warnings
from collections import Counter
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import get_keys_to_not_convert

from tilewright.core.dtypes import FLOATS
from tilewright.models.checkpoints.codecs.base import Codec, Packer
from tilewright.models.checkpoints.schemes import Settings, codec_for, codecs_of, leaving_plain, packing
from tilewright.models.checkpoints.stored import Stored
from tilewright.models.checkpoints.survey import Source, Survey, check_complete
from tilewright.models.experts import is_experts, weight_names
from tilewright.operators.packed_weight import FP8_BLOCK, LEAST_GROUP


@dataclass
class LoadPlan:
    settings: Settings  # the `quantization_config` to save
    unused: dict[str, Tensor]
    packed: dict[str, list[Source]] = field(default_factory=dict)  # by module, in the order of its weights
    unpacked: list[Source] = field(default_factory=list)  # packed in the checkpoint, for a module that needs floats
    codecs: dict[str, Codec] = field(default_factory=dict)  # by the name of each `Stored`
    packer: Packer | None = None  # for `quantize=`
    bits: int = 0  # that the packer gives a weight
    caveat: str | None = None  # why transformers cannot read what the packer saves

    def sources(self) -> list[Source]:
        return [*[source for sources in self.packed.values() for source in sources], *self.unpacked]

    def bytes_of(self, source: Source) -> int:
        """Roughly."""
        if self.packer:
            return sum([prod(x.shape) for x in source.stored.values()]) * self.bits // 8
        return sum([x.nbytes for stored in source.stored.values() for x in stored.tensors.values()])


def plan_reading(model: Any, survey: Survey, settings: Settings, dtype: torch.dtype) -> LoadPlan:
    codecs, plan = codecs_of(settings, dtype), LoadPlan(settings, survey.unused)
    for source in [source for source in survey.sources.values() if source.is_packed]:
        module = model.get_submodule(source.module)
        if obstacle := source.obstacle or _obstacle_in_stack(source, module, survey):
            raise ValueError(f"{source.name} cannot be loaded packed, because {obstacle}")
        check_complete(source, module)
        plan.codecs |= {stored.name: codec_for(stored, codecs) for stored in source.stored.values()}
        first = source.in_order()[0]
        is_served = first.shape[-1] % LEAST_GROUP == 0 or _is_fp8(first)
        if is_experts(module) and not is_served:
            raise ValueError(f"{first.name} has {first.shape[-1]} columns, and packed experts need a multiple of 32")
        if is_experts(module) or (_is_linear(module) and is_served):
            plan.packed[source.module] = _sources_of(source.module, module, survey)
        else:
            plan.unpacked.append(source)
    if not plan.codecs:
        raise ValueError("the checkpoint's config has a quantization_config, but none of its weights is packed")
    _check_ties(model, plan, survey)
    _warn("unpacked", {x.name: "only linear layers with a multiple of 32 columns stay packed" for x in plan.unpacked})
    plan.settings = leaving_plain(settings, _module_names(plan.unpacked))
    return plan


def plan_packing(model: Any, survey: Survey, format: str, dtype: torch.dtype) -> LoadPlan:
    if packed := next((source for source in survey.sources.values() if source.is_packed), None):
        raise ValueError(f"quantize= needs plain weights, and the checkpoint's {packed.name} is packed already")
    as_gpt_oss = format == "mxfp4" and model.config.model_type == "gpt_oss"  # its own format packs only the experts
    chosen, left = {}, {}
    for name, module in _worth_packing(model, only_experts=as_gpt_oss).items():
        sources = _sources_of(name, module, survey)
        if obstacle := _obstacle_to_packing(sources, module, survey, format):
            left[name] = obstacle
        else:
            chosen[name] = sources
    if not chosen:
        reason = "".join([f": {name} is left because {why}" for name, why in left.items()][:1])
        raise ValueError(f"quantize={format!r} finds nothing to pack in a {type(model).__name__}{reason}")
    _warn("left plain", left)

    stored = [x for sources in chosen.values() for source in sources for x in source.stored.values()]
    settings, packer = packing(format, dtype, {x.shape[-1] for x in stored}, as_gpt_oss)
    plain = _module_names([source for source in survey.sources.values() if source.module not in chosen])
    plain += [name for name, module in model.named_modules() if isinstance(module, nn.Linear) and name not in chosen]
    codecs: dict[str, Codec] = {x.name: packer for x in stored}
    plan = LoadPlan(leaving_plain(settings, plain), survey.unused, chosen, codecs=codecs, packer=packer)
    plan.bits = 8 if format == "fp8" else 4
    caveats = [_caveat(source, model.get_submodule(source.module), format) for source in plan.sources()]
    plan.caveat = None if as_gpt_oss else next(filter(None, caveats), None)
    return plan


def _caveat(source: Source, module: nn.Module, format: str) -> str | None:
    """Why transformers would raise on this weight once it is saved, or misread it."""
    if is_experts(module) and format == "nf4":
        return f"transformers reads no NF4 experts, such as {source.name}"
    if is_experts(module) and not source.each:
        return f"transformers refuses or misreads merged experts in {format}, such as {source.name}"
    if isinstance(module, Conv1D) and format in ("int4", "mxfp4"):
        return f"transformers leaves the weight of a Conv1D in {format} random, such as {source.name}"
    if format == "fp8" and any([side > FP8_BLOCK and side % FP8_BLOCK for side in source.in_order()[0].shape[-2:]]):
        return f"{source.name} ends in a part of a block, which transformers refuses or misreads when it dequantises"
    return None


def _check_ties(model: Any, plan: LoadPlan, survey: Survey) -> None:
    """Only a weight that is unpacked at load can be tied, and only to those that the checkpoint leaves out."""
    packed, unpacked = [{source.name for source in each} for each in (plan.sources(), plan.unpacked)]
    for target, source in model.all_tied_weights_keys.items():
        if {target, source} & packed and (source not in unpacked or target in survey.sources):
            raise ValueError(
                f"{target if target in packed else source} is packed, and the config ties {target} to {source}. "
                "If the checkpoint has both, pass tie_word_embeddings=False"
            )


def _is_linear(module: nn.Module) -> bool:
    return type(module).forward in (nn.Linear.forward, Conv1D.forward)


def _is_fp8(stored: Stored) -> bool:
    return "" in stored.tensors and stored.tensors[""].dtype is torch.float8_e4m3fn


def _sources_of(name: str, module: nn.Module, survey: Survey) -> list[Source]:
    keys = [f"{name}.{each}" for each in (weight_names(module) if is_experts(module) else ["weight"])]
    return [survey.sources[key] for key in keys if key in survey.sources]


def _module_names(sources: list[Source]) -> list[str]:
    """Both the model's and the checkpoint's, since readers differ in which they compare."""
    owned = [source for source in sources if source.attribute in ("weight", "down_proj")]
    stored = [x.name.rpartition(".")[0] for source in owned if not source.each for x in source.stored.values()]
    return [*[source.module for source in owned], *stored]


def _worth_packing(model: Any, only_experts: bool) -> dict[str, nn.Module]:
    """As quantisers do, it leaves the head, tied weights, routers, and what the model keeps in float32."""
    modules, kept = dict(model.named_modules()), set(get_keys_to_not_convert(model))
    wide = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    blocks = {name.rpartition(".")[0] for name, module in modules.items() if is_experts(module)}

    def is_wanted(name: str, module: nn.Module) -> bool:
        if is_experts(module) or getattr(module._parameters.get("down_proj"), "ndim", 0) == 3:
            return True
        is_kept = name in kept or f"{name}.bias" in kept or any([f".{each}." in f".{name}." for each in wide])
        is_router = name.rpartition(".")[0] in blocks
        return isinstance(module, nn.Linear | Conv1D) and not (only_experts or is_kept or is_router)

    return {name: module for name, module in modules.items() if is_wanted(name, module)}


def _obstacle_in_stack(source: Source, module: nn.Module, survey: Survey) -> str | None:
    if not is_experts(module):
        is_matrix = getattr(module, source.attribute).ndim == 2
        return None if is_matrix else f"{type(module).__name__} is not on transformers' experts interface"
    if getattr(module, "has_post_expert_norm", False):
        return "it normalises each expert's output"
    sources = _sources_of(source.module, module, survey)
    if len(sources) < 2 or sources[0].is_packed != sources[1].is_packed or source not in sources:
        return "the experts' other weight is missing, or is not packed with it"
    parts = {part for each in sources for stored in each.stored.values() for part in stored.tensors}
    if parts & {"g_idx", "_g_idx"} and len(list(module.parameters())) > 2:
        return "experts with a g_idx can have no parameters but their two weights"
    return None


def _obstacle_to_packing(sources: list[Source], module: nn.Module, survey: Survey, format: str) -> str | None:
    if not (is_experts(module) or _is_linear(module)):
        return f"{type(module).__name__} is neither a plain linear layer nor on transformers' experts interface"
    if not sources:
        return "the checkpoint has no tensor of its own for it"
    for source in sources:
        if obstacle := source.obstacle or _obstacle_in_stack(source, module, survey):
            return obstacle
        check_complete(source, module)
        for stored in source.stored.values():
            stored.require("", FLOATS, stored.oriented_shape(stored.shape))
            if format != "fp8" and stored.shape[-1] % LEAST_GROUP:
                return f"its {stored.shape[-1]} columns are no multiple of 32"
    return None


def _warn(what: str, reasons: dict[str, str]) -> None:
    for reason, count in Counter(reasons.values()).items():
        first = next(name for name, why in reasons.items() if why == reason)
        others = f" and {count - 1} more" if count > 1 else ""
        warnings.warn(f"tilewright.load {what} {first}{others}, because {reason}", stacklevel=2)
