"""What a user is told of a call that disagrees."""

from __future__ import annotations

import os
import sys
import tempfile
import traceback
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from tilewright.compat import current_autograd_node, schema_of
from tilewright.core.dtypes import short_name
from tilewright.verification.call import ObservedCall, is_number

_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")
_MOST_TENSORS = 12  # an optimizer's call has hundreds


def describe(call: ObservedCall, difference: str) -> str:
    lines = [f"Tilewright's {call.op.name}{'_backward' * bool(call.gradients_of)} disagrees with PyTorch: {difference}"]
    for name, x in list(call.tensors.items())[:_MOST_TENSORS]:
        lines.append(f"  {name}: {short_name(x.dtype)}, shape {list(x.shape)}, strides {list(x.stride())}, {x.device}")
    lines += _origin()
    try:
        lines += ["To reproduce it:", *(f"    {line}" for line in _reproduction(call, _save(call)))]
    except (OSError, RuntimeError) as error:
        lines.append(f"Its tensors could not be saved: {error}")
    if call.is_own:
        return "\n".join([*lines, "It runs whatever the switch says. In a model, undo() takes back tilewright.patch."])
    excluded = call.op.name if "." in call.op.name else f"{call.op.name}.default"
    return "\n".join([*lines, f"To leave it to PyTorch, pass exclude={excluded!r}."])


def first_wrong(name: str, wrong: torch.Tensor, ours: torch.Tensor, stock: torch.Tensor, exact: Any) -> str:
    index = tuple(map(int, torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape)))
    return (
        f"{name} differs in {wrong.sum().item():,} of {wrong.numel():,} elements. "
        f"At {list(index)} it is {ours[index].item()}, and PyTorch's is {stock[index].item()}"
        + (f" ({exact[index].item()} in float64)" if exact is not None and exact.is_floating_point() else "")
    )


def _origin() -> list[str]:
    node = current_autograd_node()
    frame = _calling_line(sys._getframe())
    if node and not frame:  # autograd's own threads have no Python frames, so ask the thread that waits for them
        waiting = [x for x in sys._current_frames().values() if x.f_code.co_name == "_engine_run_backward"]
        frame = _calling_line(waiting[0]) if len(waiting) == 1 else None
    inside = f" by {node.name()}, in the backward pass" if node else ""
    if not frame:
        return [f"Called{inside or ' from outside Python'}"]
    return [f"Called{inside} at {frame.filename}:{frame.lineno}", *([f"  {frame.line}"] if frame.line else [])]


def _calling_line(frame: FrameType) -> traceback.FrameSummary | None:
    return next((x for x in reversed(traceback.extract_stack(frame)) if not x.filename.startswith(_LIBRARIES)), None)


def _save(call: ObservedCall) -> str:
    descriptor, path = tempfile.mkstemp(prefix="tilewright-verify-", suffix=".pt")
    try:
        with open(descriptor, "wb") as file:
            torch.save(call.tensors, file)
    except BaseException:
        os.unlink(path)
        raise
    return path


def _reproduction(call: ObservedCall, path: str) -> list[str]:
    policy, overload = call.policy, call.op.overload
    lines = ["import torch, tilewright as tw", f"saved = torch.load({path!r})"]
    if policy.default_dtype is not torch.float32:
        lines.append(f"torch.set_default_dtype({policy.default_dtype})")
    if policy.deterministic:
        lines.append("torch.use_deterministic_algorithms(True, warn_only=True)")
    if call.op.convolves and call.device_type == "cuda":  # cuDNN has a setting of its own, which is on by default
        lines.append(f"torch.backends.cudnn.conv.fp32_precision = {'tf32' if policy.tf32 else 'ieee'!r}")
    elif policy.tf32:
        lines.append("torch.backends.cuda.matmul.fp32_precision = 'tf32'")
    for dtype, allowed in (("fp16", policy.fp16_split_k), ("bf16", policy.bf16_split_k)):
        if not allowed:
            lines.append(f"torch.backends.cuda.matmul.allow_{dtype}_reduced_precision_reduction = (False, False)")
    switch = "batch_invariant=True" if policy.batch_invariant else f"mode={policy.mode!r}"
    pins = ", ".join(f"{name}={value!r}" for name, value in policy.pins)
    lines.append(f"with tw.verify({switch}, device={call.device_type!r}){pins and f', tw.gemm.constraints({pins})'}:")

    # Few overloads take a number for a tensor from Python. The packet finds the one that wraps it.
    wraps = any(isinstance(x, torch.Tensor) and is_number(x) for x in call.arguments.values())
    words = [
        f"{f'{argument.name}=' * argument.kwarg_only}{_source(argument.name, value)}"
        for argument, value in zip(schema_of(overload).arguments, call.arguments.values())
    ]
    forward = f"torch.ops.{overload.overloadpacket if wraps else overload}({', '.join(words)})"
    if not call.gradients_of:
        return [*lines, f"    {forward}"]
    used = [place for place, grad in enumerate(call.arguments["grads"]) if grad is not None]
    roots = "[results]" if str(schema_of(overload)).endswith("-> Tensor") else f"[results[i] for i in {used}]"
    return [
        *lines,
        f"    inputs = [saved[name].requires_grad_() for name in {list(call.gradients_of)}]",
        f"    results = {forward}",
        f"    torch.autograd.grad({roots}, inputs, [saved[f'grads[{{i}}]'] for i in {used}])",
    ]


def _source(name: str, value: Any) -> str:
    match value:
        case torch.Tensor() if is_number(value):
            return _source(name, value.item())
        case torch.Tensor() if not value.numel():  # loaded memory cannot grow, as an empty `out=` must
            return f"saved[{name!r}].new_empty_strided({list(value.shape)}, {list(value.stride())})"
        case torch.Tensor():
            return f"saved[{name!r}]"
        case list():
            return f"[{', '.join(_source(f'{name}[{i}]', item) for i, item in enumerate(value))}]"
        case torch.device():
            return repr(str(value))
        case float() if value - value:
            return f"float('{value}')"
    return repr(value)
