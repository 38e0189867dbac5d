"""Records attention over a stand-in cache as `cached_attention`, with the norms and the rotation before it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.compat import OpOverload, storage_id
from tilewright.models.generation.caches import LayerStandIn
from tilewright.models.generation.masks import MaskProbe
from tilewright.models.generation.program import Node, Recorder, Unreplayable, aten, is_same
from tilewright.operators.attention import Attention
from tilewright.operators.cached_attention import CachedAttention
from tilewright.operators.library import tensors_in
from tilewright.operators.rms_norm import RmsNorm
from tilewright.operators.rope import Rope, Rotate

OTHER_USE = "it uses its cache for more than Tilewright's attention"
# These treat each token alone.
_BY_TOKEN = {aten.mm, aten.bmm, aten.cat, aten.clone, aten.copy_, aten.empty, aten.new_empty, aten._to_copy}
_MOST_TOKENS_TO_EXPAND = 1024


class Locator(NamedTuple):
    """The buffers by which `cached_attention` finds the cache."""

    memory: Tensor
    mask: Tensor
    table: Tensor  # a row for each layer
    position: Tensor
    spans: Tensor


class CacheRecorder(Recorder):
    def __init__(self, states: list[Tensor], locator: Locator, layers: list[LayerStandIn], masks: MaskProbe) -> None:
        super().__init__(locator.position, [*states, locator.memory])
        self._locator, self._masks = locator, masks
        self._layers = {storage_id(x): layer for layer in layers for x in layer.pair}

    def record(self, op: OpOverload, args: Any, kwargs: Any, kept_args: Any, kept_kwargs: Any) -> Any:
        if op is Attention.call.overload and (layer := self._layer_behind(call := Attention(*kept_args))):
            return [self._attend(call, layer)]
        reads_cache = any([storage_id(x) in self._layers for x in tensors_in(args)])
        if reads_cache and self._masks.length > _MOST_TOKENS_TO_EXPAND:  # running it would take too much memory
            raise Unreplayable(OTHER_USE)
        return super().record(op, args, kwargs, kept_args, kept_kwargs)

    def _derivation(self, call: Attention) -> tuple[list[Node], dict[int, Tensor]]:
        """The calls that made its keys and values, and what those started from."""
        tensors = {storage_id(x): x for x in (call.k, call.v)}
        nodes = [] if tensors.keys() <= self._layers.keys() else self.program.needed_for(tensors)
        tensors |= {key: x for node in nodes for key, x in node.inputs.items()}
        return nodes, {key: x for key, x in tensors.items() if key not in self.program.creators}

    def _layer_behind(self, call: Attention) -> LayerStandIn | None:
        return next((self._layers[key] for key in self._derivation(call)[1] if key in self._layers), None)

    def _attend(self, call: Attention, layer: LayerStandIn) -> Tensor:
        nodes, sources = self._derivation(call)
        weights = [x for key, x in sources.items() if self._layers.get(key) is not layer]
        is_plain = call.q.size(2) == 1 and call.window is None and call.k.size(2) == self._masks.length
        is_plain = is_plain and call.seeds is None
        if not (layer.new and is_plain and {node.op.overloadpacket for node in nodes} <= _BY_TOKEN):
            raise Unreplayable(OTHER_USE)
        layer.is_attended = True
        window, chunk = self._masks.locality_of(call.mask)
        window = min(filter(None, (window, layer.window)), default=0)
        locator = self._locator._replace(table=self._locator.table[layer.index])
        scale = call.q.size(3) ** -0.5 if call.scale is None else call.scale
        cached = CachedAttention(call.q, *layer.new, *locator, window, chunk, scale, call.softcap, call.sinks)
        if len(weights) == 1:
            return self._attend_to_latents(call, cached, layer, weights[0])
        if weights or not all(map(_repeats, (call.k, call.v), layer.pair)):
            raise Unreplayable(OTHER_USE)
        return self._emit(self._with_norms(self._with_rotation(cached)))

    def _emit(self, call: CachedAttention) -> Tensor:
        with self:
            return call.call.overload(*call.call.arguments_of(call))

    def _attend_to_latents(
        self, call: Attention, cached: CachedAttention, layer: LayerStandIn, weight: Tensor
    ) -> Tensor:
        """MLA expands every cached token by one matrix. Its two halves can instead multiply q and the result."""
        (_, heads, _, key_dim), value_dim = call.k.shape, call.v.size(3)
        latent, rotary = layer.keys[0, :, 0], layer.values[0, :, 0]
        plain_dim, weight = key_dim - rotary.size(1), weight[0] if weight.ndim == 3 else weight
        if len(latent) != 1 or weight.shape != (latent.size(1), heads * (plain_dim + value_dim)):
            raise Unreplayable(OTHER_USE)
        to_keys, to_values = weight.unflatten(1, (heads, -1)).transpose(0, 1).split([plain_dim, value_dim], 2)
        expanded = torch.cat([(latent @ weight).view(heads, -1), rotary.expand(heads, -1)], 1)
        plain_keys, values, rotary_keys = expanded.split([plain_dim, value_dim, rotary.size(1)], 1)
        if not (
            _is_near(call.k[0, :, 0], torch.cat([plain_keys, rotary_keys], 1)) and _is_near(call.v[0, :, 0], values)
        ):
            raise Unreplayable(OTHER_USE)

        def by_head(x: Tensor, matrices: Tensor) -> Tensor:
            with self:
                return torch.bmm(x[:, :, 0].transpose(0, 1), matrices).transpose(0, 1)[:, :, None]

        q, rotary_q = call.q.split([plain_dim, rotary.size(1)], 3)
        return by_head(self._emit(replace(cached, q=by_head(q, to_keys.mT), rotary_q=rotary_q)), to_values)

    def _with_rotation(self, call: CachedAttention) -> CachedAttention:
        q, k = self._rotation_behind(call.q), self._rotation_behind(call.k)
        if not (q and k and q.layout == k.layout != "interleaved_to_halves" and q.rotary_dim == k.rotary_dim):
            return call
        if not (is_same(q.cos, k.cos) and is_same(q.sin, k.sin) and q.cos.shape == q.sin.shape):
            return call
        turned: dict[str, Any] = {"rotary_dim": q.rotary_dim or q.q.size(3), "interleaved": q.layout == "interleaved"}
        return replace(call, q=q.q, k=k.q, cos=q.cos[:, 0], sin=q.sin[:, 0], **turned)

    def _rotation_behind(self, x: Tensor) -> Rotate | None:
        """As a call that turns only the tensor that became `x`."""
        if not (node := self.program.source(x)) or not (call := node.call(Rope, Rotate)):
            return None
        call = call.general() if isinstance(call, Rope) else call
        for before, after in zip(tensors_in([call.q, call.k]), node.results):
            if is_same(after, x) and (before.shape, before.dtype) == (x.shape, x.dtype) and call.rotary_dim != 0:
                return replace(call, q=before, k=None)
        return None

    def _with_norms(self, call: CachedAttention) -> CachedAttention:
        q, k = self._norm_behind(call.q), self._norm_behind(call.k)
        if not (q and k and (q.eps, q.offset, q.cast) == (k.eps, k.offset, k.cast)):
            return call
        return replace(
            call, q=q.x, k=k.x, q_weight=q.weight, k_weight=k.weight, eps=q.eps, offset=q.offset, cast=q.cast
        )

    def _norm_behind(self, x: Tensor) -> RmsNorm | None:
        node = self.program.source(x)
        if not (node and (call := node.call(RmsNorm)) and call.residual is None and is_same(node.results[0], x)):
            return None
        fits = call.x.dtype is x.dtype and call.x.size(-1) == x.size(3) and call.weight.is_contiguous()
        return replace(call, x=call.x.view(x.shape)) if fits else None


def _repeats(x: Tensor, stand_in: Tensor) -> bool:
    """Whether it is the stand-in, perhaps with each head repeated."""
    if is_same(x, stand_in) and x.shape == stand_in.shape:
        return True
    group, rest = divmod(x.size(1), stand_in.size(1))
    if rest or (x.dtype, x.size(3)) != (stand_in.dtype, stand_in.size(3)):
        return False
    return x.is_meta or torch.equal(x[0, :, 0], stand_in[0, :, 0].repeat_interleave(group, 0))


def _is_near(x: Tensor, y: Tensor) -> bool:
    return x.dtype is y.dtype and (x.is_meta or bool((x - y).float().norm() <= y.float().norm() / 64))
