"""Vision models and an encoder, with random weights, and a training step for each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.bench.models.unet import UNet

_CLASSES, _DIFFUSION_STEPS = 1000, 1000
_TINY_ENCODER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


class Training(NamedTuple):
    model: Any
    loss: Callable[[], Tensor]
    optimizer: torch.optim.Optimizer

    def step(self) -> Tensor:
        self.optimizer.zero_grad()
        (loss := self.loss()).backward()
        self.optimizer.step()
        return loss.detach()


class Setting(NamedTuple):
    device: str
    tiny: bool = False
    dtype: torch.dtype = torch.bfloat16
    channels_last: bool = False

    def place(self, x: Any) -> Any:
        """A model, or a batch of images."""
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        return x.to(self.device, self.dtype, memory_format=layout)

    def images(self, batch: int, side: int) -> Tensor:
        return self.place(torch.randn((2, 3, 16, 16) if self.tiny else (batch, 3, side, side)))


def _pretrained_class(kind: str, head: str, setting: Setting, tiny: dict[str, Any], **sizes: Any) -> Any:
    import transformers

    config = getattr(transformers, f"{kind}Config")(**sizes | (tiny if setting.tiny else {}))
    with torch.device(setting.device):
        return setting.place(getattr(transformers, f"{kind}For{head}")(config)).train()


def _adamw(model: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def _classifier(kind: str, setting: Setting, optimizer: Callable[..., Any], **tiny: Any) -> Training:
    model = _pretrained_class(kind, "ImageClassification", setting, tiny | {"num_labels": 8}, num_labels=_CLASSES)
    images = setting.images(64, 224)
    labels = torch.randint(model.config.num_labels, images.shape[:1]).to(setting.device)
    return Training(model, lambda: F.cross_entropy(model(images).logits.float(), labels), optimizer(model))


def resnet(setting: Setting) -> Training:
    def sgd(model: Any) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, weight_decay=1e-4, foreach=True)

    return _classifier("ResNet", setting, sgd, embedding_size=8, hidden_sizes=[32, 32], depths=[1, 1])


def convnext(setting: Setting) -> Training:
    return _classifier("ConvNext", setting, _adamw, num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])


def vit(setting: Setting) -> Training:
    return _classifier("ViT", setting, _adamw, image_size=16, patch_size=8, **_TINY_ENCODER)


def bert(setting: Setting) -> Training:
    model = _pretrained_class("Bert", "MaskedLM", setting, _TINY_ENCODER | {"vocab_size": 64})
    tokens = torch.randint(1, model.config.vocab_size, (2, 8) if setting.tiny else (32, 256)).to(setting.device)
    return Training(model, lambda: model(tokens, labels=tokens).loss, _adamw(model))


def unet(setting: Setting) -> Training:
    with torch.device(setting.device):
        model = setting.place(UNet((16, 16), 1, 4) if setting.tiny else UNet((128, 256, 256, 512), 2, 32))
    images = setting.images(32, 64)

    def loss() -> Tensor:
        steps, noise = torch.randint(_DIFFUSION_STEPS, images.shape[:1], device=images.device), torch.randn_like(images)
        noisy = images.lerp(noise, (steps / _DIFFUSION_STEPS).view(-1, 1, 1, 1).to(images.dtype))
        return F.mse_loss(model(noisy, steps).float(), noise.float())

    return Training(model, loss, _adamw(model))


SUBJECTS = {"ResNet-50": resnet, "ConvNeXt-T": convnext, "UNet": unet, "ViT-B": vit, "BERT-base": bert}
