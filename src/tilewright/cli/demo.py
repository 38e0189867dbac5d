"""`tilewright demo`."""

from __future__ import annotations

import torch

from tilewright.bench.runner import in_turns
from tilewright.cli import demo_models
from tilewright.cli.demo_generation import show_generation
from tilewright.runtime.report import report
from tilewright.runtime.switch import enabled
from tilewright.tuning.timing import wall_time


def show_demo(name: str | None) -> None:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    _show_forward(name, device)
    if not name:
        show_generation(device)


@torch.inference_mode()
def _show_forward(name: str | None, device: torch.device) -> None:
    accelerator = device.type != "cpu"
    forward = demo_models.pretrained(name, device) if name else demo_models.built_in(device)
    print(f"Model: {name or 'a small built-in transformer'}, in bf16")
    if accelerator:
        print(f"Device: {torch.get_device_module(device).get_device_name()}")
    else:
        print("No GPU found: our kernels run in Triton's interpreter, which shows their answers and not their speed.")

    expected = forward().float()
    with enabled(device=device):
        outputs = []
        first_us = wall_time([lambda: outputs.append(forward())])
    one_pass = report()

    turns, repeats = (15, 10) if accelerator else (1, 1)
    stock_us, ours_us = in_turns(lambda: wall_time([forward] * repeats), "fast", turns, device.type)

    difference = outputs[0].float() - expected
    print(f"\nLargest difference from stock: {difference.abs().max():.3g}, in outputs up to {expected.abs().max():.3g}")
    print(f"Relative difference: {difference.norm() / expected.norm():.2g} (bf16 rounds to 0.004)")
    print(f"\nStock PyTorch  {stock_us / 1e3:10.2f} ms")
    print(
        f"Tilewright     {ours_us / 1e3:10.2f} ms  " + (f"{stock_us / ours_us:.2f}x" if accelerator else "interpreted")
    )
    print(f"First pass     {first_us / 1e3:10.2f} ms  planning and compiling, once")
    print(f"\n{one_pass}")
