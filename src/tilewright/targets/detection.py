"""Chooses the target for a chip, from what its driver reports and from the environment."""

from __future__ import annotations

import os
import warnings
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.targets.lookup import find_profile, installed_profiles
from tilewright.targets.profile_file import Profile
from tilewright.targets.profiles import INTERPRETER, amd, nvidia
from tilewright.targets.target import Target
from tilewright.targets.vendors import UNKNOWN, VENDORS

_OVERRIDE = "TILEWRIGHT_TARGET"


class Chip(NamedTuple):
    """What Triton and torch report of a device. A field that they do not report is None."""

    backend: str
    arch: int | str
    device_type: str
    cores: int | None = None
    warp_size: int | None = None
    shared_bytes: int | None = None
    vendor: str | None = None  # where the back end does not tell it


def overriding_profile() -> Profile | None:
    name = os.environ.get(_OVERRIDE, "").strip()
    try:
        return find_profile(name) if name else None
    except ValueError as error:
        raise ValueError(f"{_OVERRIDE}: {error}") from error


@cache
def warn_of_mixed_triton() -> None:
    """Vendors ship the `triton` package under other distribution names, so pip will write one over another."""
    spec = find_spec("triton")
    records = Path(spec.origin).parents[1].glob("*.dist-info/RECORD") if spec and spec.origin else ()
    owners = sorted(path.parent.stem for path in records if b"\ntriton/__init__.py," in path.read_bytes())
    if len(owners) > 1:
        message = f"Tilewright found Triton's files installed by {' and '.join(owners)}, one over the other."
        warnings.warn(f"{message} Uninstall both, then install the one for your GPU.", RuntimeWarning, stacklevel=1)


def for_chip(chip: Chip) -> Target:
    """Limits and features come from a profile. Kernels are always compiled for the real chip."""
    profile = overriding_profile()
    if profile is None:
        matches = [profile for profile in installed_profiles() if _describes(profile, chip)]
        profile = max(matches, key=lambda profile: "arch" in profile.stated, default=Profile(_built_in(chip)))
    elif profile.target.vendor in ("nvidia", "amd") and not _same_arch(profile.target, chip):
        raise ValueError(f"{_OVERRIDE} names {profile.target.name}, and this chip is {chip.backend} {chip.arch}")
    sizes = {key: getattr(chip, key) for key in ("cores", "warp_size", "shared_bytes") if key not in profile.stated}
    reported = {key: size for key, size in sizes.items() if size is not None}
    # PyTorch's grid follows the chip, whatever a profile says.
    reported["random_blocks"] = _built_in(chip).random_blocks // UNKNOWN.cores * (chip.cores or 0)
    return profile.target.changed(backend=chip.backend, arch=chip.arch, device_type=chip.device_type, **reported)


def for_interpreter() -> Target:
    profile = overriding_profile()
    return interpreting(profile.target) if profile else INTERPRETER


def interpreting(target: Target) -> Target:
    """The target's limits and tiles, on CPU tensors."""
    absent: dict[str, Any] = {"dependent_launch": False, "has_warpgroups": False}
    return replace(target, backend="interpreter", arch="cpu", device_type="cpu", **absent)


def _built_in(chip: Chip) -> Target:
    if chip.vendor:
        return VENDORS[chip.vendor]
    if chip.backend == "cuda" and chip.device_type == "cuda":
        return nvidia(int(chip.arch), UNKNOWN.cores, UNKNOWN.shared_bytes)
    if chip.backend == "hip":
        return amd(str(chip.arch), UNKNOWN.cores)
    # The device type matters too: Intel's back end and Kunlunxin's are both "xpu".
    kind = (chip.backend, chip.device_type)
    known = [target for target in VENDORS.values() if (target.backend, target.device_type) == kind]
    return known[0] if known else replace(UNKNOWN, name=f"{chip.backend}-{chip.arch}")


def _describes(profile: Profile, chip: Chip) -> bool:
    """Without an arch, a profile is for every chip of its back end, unless that is NVIDIA's or AMD's."""
    target = profile.target
    if (target.backend, target.device_type) != (chip.backend, chip.device_type):
        return False
    return _same_arch(target, chip) if "arch" in profile.stated else chip.backend not in ("cuda", "hip")


def _same_arch(target: Target, chip: Chip) -> bool:
    return str(target.arch) == str(chip.arch).lower()
