"""Losses, fused optimizers, the gradient scaler, and the products that only some models call."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from declared_cases import train

from aten_cases import Maker, case


@case
def elementwise_losses(new: Maker) -> None:
    x, target, weight = (new(*shape, dtype=torch.float32) for shape in [(37, 72), (37, 72), (72,)])
    train(lambda x: F.smooth_l1_loss(x, target), x)
    train(lambda x: F.binary_cross_entropy(x, target, weight), x)
    F.binary_cross_entropy_with_logits(x.detach(), target, pos_weight=weight)


@case
def loss_of_images(new: Maker) -> None:
    train(lambda x: F.nll_loss(x, new.ids(35, 3, 9, 24), new(35)), new(3, 35, 9, 24))
    train(lambda x: F.nll_loss(x, new.ids(5, 2, 7, 43), reduction="none"), new(2, 5, 7, 43))


@case
def fused_optimizers(new: Maker) -> None:
    params, grads, means, squares, maxima = (
        [new(1003, dtype=torch.float16), new(9, dtype=torch.float16)] for _ in range(5)
    )
    step, lr, scale, found_inf = (new(dtype=torch.float32) for _ in range(4))
    shared: Any = {"lr": lr, "weight_decay": 0.1, "maximize": False, "grad_scale": scale, "found_inf": found_inf}
    adam: Any = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-3, "amsgrad": True}
    torch._fused_adamw_(params, grads, means, squares, maxima, [step] * 2, **adam, **shared)
    torch._fused_sgd_(params, grads, means, momentum=0.9, dampening=0.0, nesterov=True, is_first_step=False, **shared)
    torch._amp_foreach_non_finite_check_and_unscale_(grads, found_inf, scale)


@case
def dot_and_activated_product(new: Maker) -> None:
    torch.dot(new(4104), new(4104))
    torch._addmm_activation(new(40), new(19, 72), new(72, 40), use_gelu=True)
