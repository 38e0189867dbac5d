"""A diffusion model's UNet, as in DDPM: residual blocks with group norm, and attention at the coarser levels."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_HEAD = 64
_FINE_LEVELS = 2  # they have no attention


class _Attention(nn.Module):
    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.norm, self.heads = nn.GroupNorm(groups, width), max(width // _HEAD, 1)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x).flatten(2).mT).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + mixed.mT.unflatten(2, x.shape[2:])


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, time_width: int, groups: int, attends: bool) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(groups, inputs), nn.SiLU(), nn.Conv2d(inputs, width, 3, padding=1))
        self.time = nn.Sequential(nn.SiLU(), nn.Linear(time_width, width))
        self.second = nn.Sequential(
            nn.GroupNorm(groups, width), nn.SiLU(), nn.Dropout(0.1), nn.Conv2d(width, width, 3, padding=1)
        )
        self.skip = nn.Identity() if inputs == width else nn.Conv2d(inputs, width, 1)
        self.attention = _Attention(width, groups) if attends else nn.Identity()

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.attention(self.skip(x) + self.second(self.first(x) + self.time(time)[:, :, None, None]))


class UNet(nn.Module):
    def __init__(self, widths: Sequence[int], blocks: int, groups: int) -> None:
        super().__init__()
        self.base, time_width = widths[0], 4 * widths[0]
        self.time = nn.Sequential(nn.Linear(self.base, time_width), nn.SiLU(), nn.Linear(time_width, time_width))
        self.stem, self.down, self.up = nn.Conv2d(3, self.base, 3, padding=1), nn.ModuleList(), nn.ModuleList()
        skips, last = [self.base], len(widths) - 1
        for level, width in enumerate(widths):
            for _ in range(blocks):
                self.down.append(_Block(skips[-1], width, time_width, groups, level >= _FINE_LEVELS))
                skips.append(width)
            if level < last:
                self.down.append(nn.Conv2d(width, width, 3, 2, 1))
                skips.append(width)
        inputs = widths[last]
        self.middle = _Block(inputs, inputs, time_width, groups, attends=True)
        for level, width in reversed(list(enumerate(widths))):
            for _ in range(blocks + 1):
                self.up.append(_Block(inputs + skips.pop(), width, time_width, groups, level >= _FINE_LEVELS))
                inputs = width
            if level:
                self.up.append(nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1)))
        self.head = nn.Sequential(nn.GroupNorm(groups, inputs), nn.SiLU(), nn.Conv2d(inputs, 3, 3, padding=1))

    def forward(self, x: Tensor, steps: Tensor) -> Tensor:
        angles = steps[:, None] * 1e-4 ** torch.linspace(0, 1, self.base // 2, device=x.device)
        time = self.time(torch.cat([angles.sin(), angles.cos()], 1).to(x.dtype))
        skips = [self.stem(x)]
        for layer in self.down:
            skips.append(layer(skips[-1], time) if isinstance(layer, _Block) else layer(skips[-1]))
        x = self.middle(skips[-1], time)
        for layer in self.up:
            x = layer(torch.cat([x, skips.pop()], 1), time) if isinstance(layer, _Block) else layer(x)
        return self.head(x)
