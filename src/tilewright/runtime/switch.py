"""The switch: which of PyTorch's operators run on our kernels."""

from __future__ import annotations

import atexit
import difflib
import inspect
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from tilewright.aten.unserved import unserved_kernels, unserved_sums  # importing from the package fills the registry
from tilewright.compat import OpOverload, OpOverloadPacket
from tilewright.core import REGISTRY, Op, Policy
from tilewright.core.locks import fork_safe_lock
from tilewright.core.policy import Mode, require_mode
from tilewright.runtime import attention_dropout, full_from_tensor, native, readiness, workers
from tilewright.runtime.ambient import current_policy, set_switch
from tilewright.runtime.device import check_bundle
from tilewright.runtime.override import Override, override_for
from tilewright.targets import Target
from tilewright.targets.detection import overriding_profile, warn_of_mixed_triton

# What ATen adds to the name that users know, so that "softmax" covers _softmax and _softmax_backward_data, and
# "batch_norm" covers cudnn_batch_norm and _native_batch_norm_legit.
_ATEN_AFFIXES = re.compile(
    r"^(_fused_|_?native_|cudnn_|miopen_|_(?!_))"
    r"|(_legit|_no_training|_(no|with)_update|_with_indices|_v2|(?<=nll_loss)2d|(?<=unique)2)*"
    r"(_forward|(_dense)?_backward(_data)?)?$"
)


def _public_names(part: str) -> list[str]:
    return sorted({_ATEN_AFFIXES.sub("", op.family) for op in REGISTRY.values() if part in op.family})


# PyTorch runs these as other operators, so they have no kernel of their own to replace.
_PARTS = {
    "matmul": ["mm", "bmm", "mv"],
    "linear": ["addmm", "mm", "bmm", "mv"],
    "cross_entropy": ["log_softmax", "nll_loss"],
    "scaled_dot_product_attention": [name for name in REGISTRY if "attention" in name],
    **{f"conv{kind}{rank}d": ["convolution"] for kind in ("", "_transpose") for rank in (1, 2, 3)},
    **{f"{kind}_pool1d": [f"{kind}_pool2d"] for kind in ("max", "avg", "adaptive_max", "adaptive_avg")},
    "instance_norm": ["batch_norm"],
    "interpolate": _public_names("upsample_"),
    "pad": _public_names("_pad"),
    **{f"rand{like}": ["uniform"] for like in ("", "_like")},
    **{f"randn{like}": ["normal"] for like in ("", "_like")},
    **{f"randint{like}": ["random"] for like in ("", "_like")},
}

Names = str | Callable[..., Any] | Iterable[str | Callable[..., Any]] | None


@dataclass(frozen=True)
class _Settings:
    mode: Mode
    batch_invariant: bool
    device_type: str
    names: frozenset[str]
    wait: bool = True
    assumed_target: Target | None = None  # of a dry run
    count_unserved: bool = False


@dataclass(eq=False)
class _Scope:
    settings: _Settings | None


# The dispatcher is process-wide, and so is the switch: the innermost open scope decides for every thread.
_scopes = [_Scope(None)]
_installed: list[Override] = []
_lock = fork_safe_lock()
_assumed = ContextVar[_Settings | None]("assumed settings", default=None)


def enable(
    mode: Mode = "fast",
    include: Names = None,
    exclude: Names = None,
    batch_invariant: bool = False,
    device: str | torch.device | None = None,
    wait: bool = True,
    *,
    count_unserved: bool = False,
) -> None:
    """Run PyTorch's operators on Tilewright's kernels from now on. A second call replaces the settings.

    A call that Tilewright declines runs on PyTorch's own kernel, and raises PyTorch's own errors. That kernel may call
    other operators, which are served and counted in turn: PyTorch's `clone` calls `copy_`.

    The switch applies to the whole process, because autograd runs the backward pass on its own threads. It works with
    autocast, inference mode, side streams and CUDA graph capture. It does not start CUDA unless `TILEWRIGHT_BUNDLE` is
    set, so the process can still fork or set `CUDA_VISIBLE_DEVICES` afterwards.

    Args:
        mode: `"fast"` declines the calls on which PyTorch is known to be quicker. `"all"` runs our kernel wherever it
            is correct.
        include: Serve only these operators. `"add"` or `torch.add` names every form of the operator and its backward,
            `"add_"` the in-place forms, and `"add.Tensor"` or `"silu.default"` one overload.
        exclude: Leave these operators to PyTorch. They are named as for `include`.
        batch_invariant: Give each row's result the same bits in any batch. It implies `mode="all"`.
        device: The type of device to serve; an index is ignored. None is the accelerator, and on a machine without
            one the call warns and changes nothing. `"cpu"` uses Triton's interpreter, which is slow.
        wait: If False, PyTorch serves each call until our kernel has compiled, and the native module builds in the
            background. A result's last bits may then change during a run, so `batch_invariant` is refused.
        count_unserved: Also count the calls of PyTorch's device kernels that Tilewright has no operator for, in
            `report().unserved`.

    Raises:
        ValueError: A name in `include` or `exclude` is unknown, or is one such as `"matmul"` that PyTorch runs as
            other operators.

    Without waiting:
        - A patched model runs its stock forward, with cuDNN's attention off, until its kernels are built. In training
          it changes over after an optimizer step, because checkpointing must run the same operators twice.
        - After that, a patched layer waits for any kernel that the compile workers did not foresee. They read the
          config of a transformers text model, and know nothing of adapters, autocast or your own classes.
        - `torch.compile` of a patched model still waits, as do direct calls of `tw.nn`, `tw.moe` and `tw.matmul`.
        - With `TILEWRIGHT_COMPILE_WORKERS=0`, every call waits once the native module is loaded.
        - The report counts the calls that PyTorch served as declined, except those before the native module loaded.
        - If the native build fails, there is one warning and PyTorch keeps every call.
    """
    with _lock:
        _scopes[-1].settings = _settings(mode, include, exclude, batch_invariant, device, wait, count_unserved)
        _apply()


def disable() -> None:
    """Remove every override from PyTorch's dispatcher. Patched models stay patched."""
    with _lock:
        _scopes[-1].settings = None
        _apply()


@contextmanager
def enabled(
    mode: Mode = "fast",
    include: Names = None,
    exclude: Names = None,
    batch_invariant: bool = False,
    device: str | torch.device | None = None,
    wait: bool = True,
    *,
    count_unserved: bool = False,
) -> Iterator[None]:
    """Call `enable` for the length of a `with` block. Blocks nest, and each restores the settings before it."""
    with _lock:
        scope = _Scope(_settings(mode, include, exclude, batch_invariant, device, wait, count_unserved))
        _scopes.append(scope)
    try:
        _apply()
        yield
    finally:
        if _lock is not None:  # at exit, Python may clear this module before it closes a block that was left open
            with _lock:
                _scopes.remove(scope)
                _apply()


@contextmanager
def off_on_cpu() -> Iterator[None]:
    """For code that needs PyTorch's own CPU kernels. A switch that serves a GPU stays on."""
    if (settings := _scopes[-1].settings) is None or settings.device_type != "cpu":
        yield
        return
    with enabled(include=[], device="cpu", wait=settings.wait):
        yield


def ops() -> list[str]:
    """List the ATen overloads that Tilewright serves, such as `"add.Tensor"`."""
    return sorted(REGISTRY)


def current_settings() -> _Settings | None:
    """None while the switch is off."""
    return _assumed.get() or _scopes[-1].settings


def expected_policy() -> Policy:
    """That of a call now or, while the switch is off, after a plain `enable()`."""
    settings = current_settings()
    return current_policy(settings.mode, settings.batch_invariant) if settings else current_policy("fast", False)


@contextmanager
def assuming(mode: Mode, batch_invariant: bool, target: Target) -> Iterator[None]:
    """Lets a dry run in this thread take the paths that it would with the switch on."""
    token = _assumed.set(_Settings(mode, batch_invariant, target.device_type, frozenset(REGISTRY), True, target))
    try:
        yield
    finally:
        _assumed.reset(token)


def _settings(
    mode: Mode,
    include: Names,
    exclude: Names,
    batch_invariant: bool,
    device: str | torch.device | None,
    wait: bool,
    count_unserved: bool,
) -> _Settings | None:
    require_mode(mode)
    for name, flag in (("batch_invariant", batch_invariant), ("wait", wait), ("count_unserved", count_unserved)):
        if isinstance(flag, str):  # "false" would count as true
            raise TypeError(f"{name} must be True or False, not {flag!r}")
    if batch_invariant and not wait:
        raise ValueError("wait=False lets PyTorch serve some calls, so it cannot go with batch_invariant=True")
    workers.count()  # a bad setting is an error here, and not a warning from each operator
    names = (set(REGISTRY) if include is None else _resolve("include", include)) - _resolve("exclude", exclude or ())
    device_type = _device_type(device)
    if device_type is None:
        return _scopes[-1].settings
    warn_of_mixed_triton()
    overriding_profile()
    if wait or native.is_built():
        native.load()  # before anything changes, since building it can fail
    else:
        native.build_in_background().add_done_callback(_apply_when_built)
    check_bundle(device_type)
    served = frozenset(names & _available(device_type))
    return _Settings(mode, bool(batch_invariant), device_type, served, bool(wait), count_unserved=bool(count_unserved))


def _device_type(device: str | torch.device | None) -> str | None:
    wanted = None if device is None else torch.device(device).type
    if wanted == "cpu":
        return wanted
    # `is_available` would start the CUDA driver, after which a worker could neither choose its GPU nor be forked.
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.device_count() else None
    if wanted is None and accelerator is None:
        warnings.warn(
            "Tilewright found no accelerator, so nothing changes. "
            "device='cpu', or a command's --device cpu, runs CPU tensors through Triton's interpreter, for testing.",
            RuntimeWarning,
            stacklevel=4,
        )
        return None
    if accelerator is None or wanted not in (None, accelerator.type):
        raise ValueError(f"device={device!r} is not available; this machine's accelerator is {accelerator}")
    return accelerator.type


@cache
def _available(device_type: str) -> set[str]:
    return {name for name, op in REGISTRY.items() if op.runs_on(device_type)}


def _resolve(argument: str, names: Any) -> set[str]:
    is_one = isinstance(names, str | bytes) or callable(names) or not isinstance(names, Iterable)
    overloads: set[str] = set()
    for given in [names] if is_one else names:
        if (name := _name_of(argument, given)) not in _groups():
            raise ValueError(f"{argument}: {name!r} is not an operator that Tilewright serves. {_hint(name)}")
        overloads |= _groups()[name]
    return overloads


def _name_of(argument: str, given: Any) -> str:
    if isinstance(given, str | OpOverload | OpOverloadPacket):
        return str(given).removeprefix("aten::").removeprefix("aten.")
    # A method of Tensor names its module only through its class.
    module = getattr(getattr(given, "__objclass__", given), "__module__", None) or ""
    if inspect.isroutine(given) and module.partition(".")[0] == "torch":
        return given.__name__
    raise ValueError(f"{argument} takes PyTorch's operators, such as 'add' or torch.add, and not {given!r:.60}")


def _hint(name: str) -> str:
    if name.startswith(("tilewright", "tw.")):
        return "The switch covers only PyTorch's operators, and Tilewright's own always run."
    if name in _PARTS:
        return f"PyTorch runs it as other operators, so name those: {_PARTS[name]}."
    if isinstance(getattr(torch.ops.aten, name, None), OpOverloadPacket):
        return "PyTorch has it, and may run it as other operators: tilewright.report() lists those that ran."
    near = difflib.get_close_matches(name, [key for key in _groups() if not key.endswith(".default")])
    return f"Did you mean {' or '.join(map(repr, near))}?" if near else "tilewright.ops() lists them."


@cache
def _groups() -> dict[str, set[str]]:
    """The overloads that each name stands for: "add" for every form, "add_" for the in-place ones."""
    groups: dict[str, set[str]] = {}
    for name, op in REGISTRY.items():
        packet, _, overload = name.partition(".")
        for key in (op.family, _ATEN_AFFIXES.sub("", op.family), packet, f"{packet}.{overload or 'default'}"):
            groups.setdefault(key, set()).add(name)
    return groups


def _intercepted(settings: _Settings) -> Iterator[Op]:
    yield from map(REGISTRY.__getitem__, settings.names)
    if settings.batch_invariant:
        yield from unserved_sums(settings.device_type)
    if settings.count_unserved:
        yield from unserved_kernels(settings.device_type)


def _drops_attention_weights(settings: _Settings) -> bool:
    kernels = _available(settings.device_type).intersection(_PARTS["scaled_dot_product_attention"])
    return (settings.mode == "all" or settings.batch_invariant) and kernels | {"random_.from"} <= settings.names


def _apply() -> None:
    with _lock:
        settings = _scopes[-1].settings
        readiness.set_waiting(settings is None or settings.wait)
        if not native.is_loaded():  # nothing was ever switched on, or it is being built
            return
        wanted = [override_for(op, settings.device_type) for op in _intercepted(settings)] if settings else []
        set_switch(*((settings.mode, settings.batch_invariant) if settings else ("fast", False)))
        full_from_tensor.serve(settings.device_type if settings and "full" in settings.names else None)
        attention_dropout.serve(settings.device_type if settings and _drops_attention_weights(settings) else None)
        for override in set(_installed) - set(wanted):
            override.remove()
        _installed[:] = wanted
        for override in wanted:
            override.install()


def _apply_when_built(build: Future[Any]) -> None:
    try:
        build.result()
        native.load()
    except Exception as error:
        readiness.fail(str(error))
    else:
        _apply()


@atexit.register
def _disable_before_python_stops() -> None:
    """A plan-cache miss calls into Python, which is no longer safe once the interpreter shuts down."""
    with _lock:
        for scope in _scopes:
            scope.settings = None
        _apply()
