"""Losses, fused optimizers and the gradient scaler."""

from __future__ import annotations

import torch
from torch import Size

from fuzzing.draw import Draw
from fuzzing.rules import Arguments, rule

_ELEMENTWISE = ("huber_loss", "smooth_l1_loss", "soft_margin_loss", "binary_cross_entropy")


@rule(*_ELEMENTWISE, *(f"{name}_backward" for name in _ELEMENTWISE), "binary_cross_entropy_with_logits")
def _elementwise_loss(d: Draw) -> Arguments:
    family, shape, reduction = d.pair.family, d.shape(), d.pick("reduction", (0, 1, 2), costly=True)
    d.values = ("normal", "ties")
    x, target = d.tensor("self", shape), d.tensor("target", shape)
    if family == "smooth_l1_loss_backward" and d.device == "cpu" and not x.is_floating_point():
        raise TypeError("PyTorch's CPU kernel may divide by an integer zero, which ends the process")
    if "cross_entropy" in family:  # any other value trips a device-side assertion
        x, target = x if "logits" in family else _probabilities(x), _probabilities(target)
    elif "margin" in family:
        target = target.sign()
    weights = {name: d.pick(name, (None, shape, shape[-1:]), costly=True) for name in ("weight", "pos_weight")}
    given = {"self": x, "target": target, "reduction": reduction, "grad_output": Size([]) if reduction else shape}
    return given | weights | dict.fromkeys(("beta", "delta"), d.pick("threshold", (1.0, 0.25, 4.0, 0.0)))


def _probabilities(x: torch.Tensor) -> torch.Tensor:
    return (x / 4).clamp(0, 1).to(x.dtype)


@rule("nll_loss2d_forward", "nll_loss2d_backward")
def _pixel_loss(d: Draw) -> Arguments:
    pixels = [d.size("images", 3), d.size("height", 16), d.size("width", 32 if d.device == "cpu" else 128)]
    classes, reduction = d.size("classes", 64, least=1), d.pick("reduction", (0, 1, 2), costly=True)
    weight = d.random("weight", (classes,), d.dtype()).abs() if d.pick("weighted", (0, 1), costly=True) else None
    return {
        "self": Size([pixels[0], classes, *pixels[1:]]),
        "target": d.indices("target", pixels, 0, classes, narrow=False),
        "weight": weight,
        "reduction": reduction,
        "ignore_index": d.pick("ignored", (-100, 0)),
        "grad_output": Size([] if reduction else pixels),
        "total_weight": torch.full((), 3, dtype=d.dtype(), device=d.device),
    }


def _shapes(d: Draw) -> list[tuple[int, int]]:
    count = d.pick("tensors", (2, 1, 3 if d.device == "cpu" else 35), costly=True)
    return [(d.size("rows", 16), d.size("columns") + i % 2) for i in range(count)]


def _float(d: Draw, name: str, options: tuple[float, ...]) -> torch.Tensor:
    return torch.tensor(d.pick(name, options), dtype=torch.float32, device=d.device)


@rule("_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad")
def _optimizer_step(d: Draw) -> Arguments:
    d.values, shapes = ("normal", "ties"), _shapes(d)
    if d.device == "cpu" and "sgd" in d.pair.family:  # PyTorch's CPU kernel leaves whole vectors of 16 bits unchanged
        d.dtypes = torch.float32, torch.float64
    squares = "exp_avg_sqs", "max_exp_avg_sqs", "state_sums"
    given: Arguments = {
        name: [d.random(f"{name}[{i}]", x, d.dtype(), 1) for i, x in enumerate(shapes)]
        for name in ("self", "grads", "exp_avgs", "momentum_buffer_list", *squares)
    }
    given |= {name: [x.abs() for x in given[name]] for name in squares}
    given["state_steps"] = [_float(d, "step", (1, 7, 10_000)) + i for i in range(len(shapes))]
    choices = {"lr": (0.125, 0.0), "beta1": (0.9, 0.0), "beta2": (0.5, 0.9), "weight_decay": (0.0, 0.1)}
    choices |= {"eps": (0.01, 1.0), "dampening": (0.0, 0.25), "lr_decay": (0.0, 0.01)}
    given |= {name: d.pick(name, options) for name, options in choices.items()}
    # The overloads that take a float read it from the tensor.
    given["lr"] = torch.tensor(given["lr"], dtype=torch.float32, device=d.pick("lr.device", (d.device, "cpu")))
    given |= {"amsgrad": d.pick("amsgrad", (False, True), costly=True)}
    given |= {"momentum": d.pick("momentum", (0.9, 0.0), costly=True)}
    given |= {} if given["amsgrad"] else {"max_exp_avg_sqs": []}
    given |= {} if given["momentum"] else {"momentum_buffer_list": [], "is_first_step": False}
    # In torch 2.11, Adagrad's GPU kernel stores the unscaled gradients of only some tensors.
    unscales = d.device == "cpu" or "adagrad" not in d.pair.family or torch.__version__ >= "2.13"
    scaler = d.pick("scaler", (0, 1, 2)[: 2 + unscales], costly=True)
    given["found_inf"] = _float(d, "found_inf", (0, 1)) if scaler else None
    return given | {"grad_scale": _float(d, "grad_scale", (4, 0.5)) if scaler == 2 else None}


@rule("_amp_foreach_non_finite_check_and_unscale")
def _unscale(d: Draw) -> Arguments:
    grads = [d.view(f"self[{i}]", shape, like="self", shared=False) for i, shape in enumerate(_shapes(d))]
    return {"self": grads, "found_inf": _float(d, "found_inf", (0, 1)), "inv_scale": _float(d, "inv_scale", (0.25, 1))}


@rule("_amp_update_scale")
def _update_scale(d: Draw) -> Arguments:
    return {
        "self": _float(d, "scale", (1024, 3e38)),
        "growth_tracker": torch.tensor(d.pick("streak", (0, 2)), dtype=torch.int32, device=d.device),
        "found_inf": _float(d, "found_inf", (0, 1, 2)),
        "scale_growth_factor": d.pick("growth", (2.0, 1.1)),
        "scale_backoff_factor": d.pick("backoff", (0.5, 0.9)),
        "growth_interval": d.pick("interval", (1, 3)),
    }
