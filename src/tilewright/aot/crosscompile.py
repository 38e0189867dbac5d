"""`tilewright.compile`: the kernels that a function would launch, for any target."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch

from tilewright import targets
from tilewright.aot import dry_run
from tilewright.aot.build import build_kernels
from tilewright.compat import tree_map_only
from tilewright.compiler.amd import AmdOptions
from tilewright.compiler.kernel import Kernel
from tilewright.core.policy import Mode, require_mode
from tilewright.runtime.ambient import current_policy
from tilewright.runtime.device import tuned_winners
from tilewright.runtime.formats.workload import Call
from tilewright.targets import Target


def compile(
    fn: Callable[..., Any],
    *examples: Any,
    target: str | Target,
    mode: Mode = "fast",
    batch_invariant: bool = False,
    options: AmdOptions | None = None,
) -> list[Kernel]:
    """Compile the distinct kernels that `fn(*examples)` would launch on an NVIDIA or AMD target. It needs no GPU.

    It follows the caller's grad mode, TF32 setting and GEMM constraints, and any backward pass that `fn` starts. Your
    own `kernel[grid](...)` launches are included. A call that would be left to PyTorch has no kernel.

    Each kernel in the result has these attributes:

    - `name` and `binary`: the entry point, and the cubin or hsaco.
    - `stages`: `ttir`, `ttgir` and `llir`, then `ptx` and `cubin`, or `amdgcn` and `hsaco`.
    - `shared_bytes`: the shared memory of one program.
    - `registers` and `spills`: 32-bit words of one thread. On NVIDIA, `spills` is the whole stack frame, which `sin`
      and `cos` also use.
    - `occupancy`: an estimate, from 0 to 1, of the share of warp slots that registers and shared memory allow.
    - `matrix_instruction`: the most frequent one, or None.

    Args:
        fn: A function or a module.
        *examples: Its arguments. Only the tensors' layouts are read, so they may be on any device, `"meta"` included.
        target: An architecture or a card, such as `"gfx942"` or `"h100"`.
        mode: As for `enable`.
        batch_invariant: As for `enable`.
        options: Options of Triton's AMD back end for every kernel, such as `{"waves_per_eu": 2}`.

    Raises:
        RuntimeError: A kernel does not compile, or does not fit the chip. A matrix product first tries its other
            configs, as a real call does.

    Example:
        ```python
        x = torch.empty(4096, dtype=torch.bfloat16, device="meta")
        (kernel,) = tw.compile(torch.neg, x, target="gfx942")
        assert "buffer_load" in kernel.stages["amdgcn"] and kernel.spills == 0
        ```

    Limits:
        - `fn` runs on meta tensors, whose `is_cuda` is true. It cannot read values, name the device `cuda` or use
          autocast. For unusual inputs to attention, a GPU may choose another of PyTorch's kernels than is assumed here.
        - On AMD, a tensor gets buffer loads only if its whole storage is under 2 GiB. So an example should be a view
          of a large storage if the real tensor is one.
    """
    if not callable(fn):
        raise TypeError(f"compile takes a function or a module, not a {type(fn).__name__}")
    if not isinstance(target, str | Target):
        raise TypeError(f"target must be a name such as 'gfx942' or 'h100', not {target!r}")
    chip = targets.named(target) if isinstance(target, str) else target
    calls = trace(fn, examples, chip, mode, batch_invariant)
    winners = tuned_winners(chip, target if isinstance(target, str) else chip.name)
    build = build_kernels(calls, chip, winners, options or {})
    if build.failures:
        raise RuntimeError("\n".join(build.failures))
    return list(build.kernels.values())


def trace(
    fn: Callable[..., Any], examples: tuple[Any, ...], target: Target, mode: Mode, batch_invariant: bool = False
) -> list[Call]:
    """Runs `fn(*examples)` on meta tensors, and returns the operator calls that it makes."""
    require_mode(mode)
    args = tree_map_only(torch.Tensor, dry_run.on_meta, examples)
    tensors = chain(fn.named_parameters(), fn.named_buffers()) if isinstance(fn, torch.nn.Module) else ()
    state = {name: dry_run.on_meta(tensor) for name, tensor in tensors}
    tracks_gradients = torch.is_grad_enabled()

    def run() -> object:
        with torch.set_grad_enabled(tracks_gradients):
            return torch.func.functional_call(fn, state, args) if isinstance(fn, torch.nn.Module) else fn(*args)

    try:
        return dry_run.calls_of(run, target, partial(current_policy, mode, batch_invariant))
    except RuntimeError as error:
        if "meta" not in str(error).lower():
            raise
        raise RuntimeError(
            f"cannot follow the function on tensors that have no values: {error}\n"
            "Record it with `tilewright run --record FILE`, and give that file to `tilewright compile`."
        ) from error
