"""Finds a target by its name or its file: built in, or installed by a vendor's package."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from tilewright.targets.profile_file import BUILT_IN, RESERVED_NAMES, Profile, plain, read_profile
from tilewright.targets.target import Target

_GROUP = "tilewright.targets"


def target(name: str | os.PathLike[str]) -> Target:
    """Look up a chip's description. It needs no GPU.

    The result's public attributes are `name`, `vendor`, `backend`, `arch`, `device_type`, `dispatch_key`, `cores`,
    `warp_size`, `shared_bytes`, `max_grid`, `max_warps` and `missing_dtypes`. As the drivers do, `cores` counts SMs on
    NVIDIA, CUs on CDNA, and workgroup processors (pairs of CUs) on RDNA.

    Args:
        name: An architecture (`"gfx942"`), a card (`"h100"`), a vendor (`"ascend"`) or the path of a profile. Letter
            case, spaces and dashes in a name do not matter. A string is a path if it ends in `.toml` or holds a slash.

    Example:
        ```python
        assert tw.target("MI300X").arch == "gfx942"
        ```
    """
    return find_profile(name).target


def find_profile(name: str | os.PathLike[str]) -> Profile:
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"a target is a name such as 'h100' or the path of a profile, not {name!r}")
    if not isinstance(name, str) or name.lower().endswith(".toml") or os.sep in name:
        return read_profile(Path(os.path.expanduser(name)))
    key = plain(name)
    installed = {} if key in RESERVED_NAMES else {plain(entry.name): entry for entry in entry_points(group=_GROUP)}
    if key not in BUILT_IN | installed:
        raise ValueError(f"there is no target {name!r}; give a .toml file or one of {', '.join(BUILT_IN | installed)}")
    return _load(installed[key]) if key in installed else Profile(BUILT_IN[key])


def installed_profiles() -> Iterator[Profile]:
    """One vendor's broken package must not stop another's chip, so it is only a warning here."""
    for entry in sorted(entry_points(group=_GROUP), key=lambda entry: entry.name):
        try:
            yield _load(entry)
        except ValueError as error:
            warnings.warn(f"Tilewright skips {error}", RuntimeWarning, stacklevel=2)


def _load(entry: EntryPoint) -> Profile:
    try:
        path = entry.load()
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"it must be the path of a profile, not {path!r:.40}")
        return read_profile(Path(path))
    except Exception as error:
        raise ValueError(f"the entry point {entry.name} = {entry.value!r} in {_GROUP}: {error}") from error
