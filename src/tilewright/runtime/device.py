"""A device's target, and its kernels: each compiled once and wrapped in a launcher."""

from __future__ import annotations

import os
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from tilewright.compiler import driver
from tilewright.compiler.binaries import Binary, can_store
from tilewright.compiler.build import compile_variant
from tilewright.compiler.interpreter.run import interpret
from tilewright.compiler.lock import LANGUAGE_LOCK
from tilewright.compiler.variant import Variant
from tilewright.core import Decline, Launch
from tilewright.runtime import cuda, native
from tilewright.runtime.failures import FailedLoad
from tilewright.runtime.formats.bundle import Bundle
from tilewright.runtime.formats.store import Scope, Store, Winners
from tilewright.targets import Target, for_interpreter
from tilewright.targets.profile_file import plain

_BUNDLE = "TILEWRIGHT_BUNDLE"


class Device:
    """With a CUDA driver, kernels are launched natively; without, by Triton's launcher or its interpreter."""

    def __init__(
        self,
        target: Target,
        index: int = 0,
        cuda_driver: cuda.CudaDriver | None = None,
        card: str | None = None,
        bundle: Bundle | None = None,
    ) -> None:
        self.target = target
        self.winners = Winners(tuning_store(), target.name, card)
        self.compiles = 0
        self.builds_ahead = bundle is None and target.backend in ("cuda", "hip")
        self._bundle = bundle
        self._index = index
        self._cuda_driver = cuda_driver
        self._launchers: dict[bytes, Any] = {}
        self._failures: dict[bytes, FailedLoad] = {}
        self._variants: dict[bytes, tuple[Launch, Variant]] = {}  # a key holds the addresses of a launch's constants
        self._binary = cache(partial(Binary, target=target))

    def launcher(self, launch: Launch) -> Any:
        key = native.load().variant_key(launch)
        return self._launchers.get(key) or self._prepare(key, launch)

    def missing_binary(self, launch: Launch) -> str | None:
        """The key of the launch's binary, if asking for its launcher would compile it and a worker could instead."""
        key = native.load().variant_key(launch)
        if key in self._launchers or key in self._failures or not self.builds_ahead:
            return None
        variant = self._variant(key, launch)
        if not can_store(variant, self.target) or self._binary(variant).is_stored():
            return None
        return self._binary(variant).key

    def _variant(self, key: bytes, launch: Launch) -> Variant:
        return (self._variants.get(key) or self._variants.setdefault(key, (launch, Variant(launch))))[1]

    def _prepare(self, key: bytes, launch: Launch) -> Any:
        variant = self._variant(key, launch)
        with LANGUAGE_LOCK:
            if key in self._launchers:
                return self._launchers[key]
            failure = self._failures.get(key)
            if failure and not failure.is_due_for_retry():
                failure.raise_again()
            try:
                is_prebuilt = self._is_prebuilt(variant)
                self._launchers[key] = self._load(variant)
            except torch.OutOfMemoryError:
                raise  # the caller may free some, and call again
            except Exception as error:
                self._failures[key] = FailedLoad(error, failure)
                self._failures[key].raise_again()
            self.compiles += not is_prebuilt
            return self._launchers[key]

    def _is_prebuilt(self, variant: Variant) -> bool:
        if self._bundle:
            return self._bundle.holds(variant)
        return can_store(variant, self.target) and self._binary(variant).is_warmed()

    def _kernel(self, variant: Variant) -> Any:
        if self._bundle:
            return self._bundle.kernel(variant)
        return (
            self._binary(variant).kernel() if can_store(variant, self.target) else compile_variant(variant, self.target)
        )

    def _load(self, variant: Variant) -> Any:
        if self.target.interpreted:
            return native.load().python_launcher(partial(interpret, variant))
        kernel = self._kernel(variant)
        if self._cuda_driver and cuda.can_launch(kernel):
            return self._cuda_driver.launcher(kernel, variant, self._index, self.target.warp_size)
        if self._cuda_driver and variant.foreign:
            raise Decline("a kernel needs scratch memory, a cluster or a cooperative grid")
        return native.load().python_launcher(driver.triton_launcher(variant, kernel))


def tuning_store() -> Store:
    return Store(native.cache_folder().absolute() / "tuning")


def tuned_winners(target: Target, name: str) -> Winners:
    """The stored winners for a chip that is not in this machine, and that the user calls `name`.

    They are those of the card last tuned on that the name can mean: "sm90" has several, and "h200" excludes an H100.
    """
    store = tuning_store()
    entries, _ = store.read(Scope(target.name, None))
    cards = [entry.scope.card for entry in entries]
    if plain(name) != plain(target.name):
        cards = [card for card in cards if plain(name) in plain(card or "")]
    return Winners(store, target.name, cards[-1] if cards else None)


# By device type and index. The CPU's index is -1.
DEVICES: dict[tuple[str, int], Device] = {}


def device_for(device_type: str, index: int) -> Device:
    return DEVICES.get((device_type, index)) or DEVICES.setdefault((device_type, index), _detect(device_type, index))


def current_device(device_type: str) -> Device:
    return device_for(device_type, -1 if device_type == "cpu" else torch.accelerator.current_device_index())


def _detect(device_type: str, index: int) -> Device:
    if device_type == "cpu":
        return Device(for_interpreter())
    with torch.accelerator.device_index(index):
        target = driver.detect(torch.device(device_type, index))
    name_of = getattr(torch.get_device_module(device_type), "get_device_name", lambda index: None)
    bundle = Bundle(Path(folder), target) if (folder := os.environ.get(_BUNDLE)) else None
    return Device(target, index, cuda.system_driver() if target.backend == "cuda" else None, name_of(index), bundle)


def check_bundle(device_type: str) -> None:
    """Raises at once if the bundle does not suit the device. Inside an operator it would only warn and decline."""
    if device_type != "cpu" and os.environ.get(_BUNDLE):
        current_device(device_type)
