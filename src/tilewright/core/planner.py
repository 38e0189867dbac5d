"""The object that a planner function writes its plan into."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from operator import gt
from typing import Any

import torch

from tilewright.core.dtypes import short_name
from tilewright.core.layout import contiguous_strides
from tilewright.core.plan import Bound, Drawn, Launch, Plan, Result, Scalar, dtypes_in
from tilewright.core.policy import Policy
from tilewright.core.spec import SMALL_STORAGE_BYTES, Number, Shape, Spec, new_record
from tilewright.targets import Target


class Decline(Exception):
    """Leaves the call to PyTorch, which also raises its own error if the input is bad.

    The report counts calls by this reason, so it must not hold sizes or values.
    """


class Awaiting(Exception):
    """Ends a stage of a plan. Its argument is the tensor that the planner asked to read."""


_STAND_IN_READING = 2


@dataclass(slots=True, eq=False)
class Planner:
    target: Target
    policy: Policy
    tensor_count: int  # the call's tensors, and then also the plan's buffers
    # A planner that ranks alternatives adds its ranking to `decisions`. If the kernels then exceed shared
    # memory it is asked again, and `attempt` tells it how far to step down the list.
    attempt: int = 0
    winner_for: Callable[[Any], Any] = lambda problem: None  # gives the tuner's stored winner, or None
    readings: Iterator[int] | None = None  # what earlier stages read. None in a dry run, which plans all stages as one
    decisions: list[Any] = field(default_factory=list)
    problems: list[Any] = field(default_factory=list)  # what `tilewright tune` could time, even if the call is declined
    has_read: bool = False  # an earlier stage has run
    _buffers: list[Spec] = field(default_factory=list)
    _bounds: list[Bound] = field(default_factory=list)
    _launches: list[Launch] = field(default_factory=list)
    _holding: set[int] = field(default_factory=set)
    _releases_early: bool = False
    _random_words: int = 0

    def empty(self, shape: Shape, dtype: torch.dtype, strides: Shape | None = None) -> Spec:
        """A new dense tensor. One that the planner does not return is scratch."""
        size = prod(shape) * dtype.itemsize
        if size >= 2**63:
            raise Decline("the result's size overflows")
        if strides is None:
            strides = contiguous_strides(shape)
        buffer = new_record(Spec, (self.tensor_count, dtype, shape, strides, True, size <= SMALL_STORAGE_BYTES, 0))
        self.tensor_count += 1
        self._buffers.append(buffer)
        return buffer

    @property
    def buffers(self) -> Sequence[Spec]:
        """The results and the scratch that this stage has allocated so far."""
        return self._buffers

    def read(self, x: Spec) -> int:
        """The value of one integer that the launches so far have written, for a size that depends on the data.

        It costs a sync. Those launches run as a stage of their own, and the planner is then called again and gets the
        value here. It may still decline afterwards, so until its last read it must write to its own buffers alone.
        `x` is a buffer in its own dtype, or is narrowed to an element of one. A dry run reads 2.
        """
        if self.readings is None:
            return _STAND_IN_READING
        if (value := next(self.readings, None)) is None:
            raise Awaiting(x)
        self._buffers, self._launches, self._holding, self.has_read = [], [], set(), True
        return value

    def draw(self, words: int) -> tuple[Scalar, ...]:
        """Advances the call's generator by so many words of each subsequence. Returns where the numbers start."""
        self._random_words = words
        return tuple([Scalar(Drawn(part), torch.int64) for part in range(3)])

    def never_decline_for_speed(self) -> None:
        """For an operator of our own, which has no PyTorch kernel to take a call that fast mode declines."""
        self.policy = replace(self.policy, mode="all")

    def release_early(self) -> None:
        """For an operator of a replayed decode step. Each of its kernels lets the next one start at once."""
        self._releases_early = True

    def hold_successor(self) -> None:
        """The next launch waits for the end of the last. Started early, a small grid crowds onto the first free SMs."""
        self._holding.add(len(self._launches) - 1)

    def resize(self, out: Spec, shape: Shape, strides: Shape | None = None) -> Spec:
        """Gives an empty `out=` tensor a dense layout."""
        buffer = out._replace(shape=shape, strides=strides or contiguous_strides(shape), small_storage=False)
        self._buffers.append(buffer)
        return buffer

    def require(self, number: Number, low: float, high: float, *, allow_nonfinite: bool = False) -> None:
        """Serves only calls where `low <= number <= high`, checked on each one."""
        self._bounds.append(Bound(number, low, high, allow_nonfinite))

    def launch(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        /,
        *args: Any,
        num_warps: int = 4,
        options: tuple[tuple[str, int], ...] = (),
        **constants: Any,
    ) -> None:
        """A kernel that loops over its tiles comes with a grid that fits. `finish` declines any other that does not."""
        if 0 not in grid:
            pdl = "wait" if self.target.dependent_launch else "off"
            self._launches.append(new_record(Launch, (kernel, grid, args, constants, num_warps, options, pdl)))

    def computes_in(self, *dtypes: torch.dtype) -> None:
        """Declines if the target lacks one. A planner names those that its launch's arguments do not show."""
        missing = self.target.missing_dtypes
        if not missing:
            return
        if torch.uint8 in dtypes and any([dtype.is_floating_point for dtype in dtypes]):
            dtypes += (torch.int64,)  # a float is cast to uint8 by way of int64
        for dtype in dtypes:
            if dtype in missing:
                raise Decline(f"{self.target.name} has no {short_name(dtype)}")

    def withdraw_launches(self) -> list[Launch]:
        """Takes back the launches so far, for a planner that merges them."""
        launches, self._launches = self._launches, []
        return launches

    def finish(self, result: Result | tuple[Result, ...], awaited: Spec | None = None) -> Plan:
        """Every plan passes through here, so this enforces the target's limits."""
        target, launches = self.target, self._launches
        for index, launch in enumerate(launches):
            grid = launch.grid
            if grid[0] > target.max_grid[0] or (len(grid) > 1 and any(map(gt, grid, target.max_grid))):
                raise Decline("the grid would pass the target's limit")
            if target.missing_dtypes:
                self.computes_in(*dtypes_in((launch.args, tuple(launch.constants.values()))))
            if launch.num_warps > target.max_warps:  # every kernel works with any number of warps
                launches[index] = launch._replace(num_warps=target.max_warps)
        results = () if result is None else (result,) if isinstance(result, (Spec, list, int)) else result
        if self._releases_early and target.dependent_launch:
            launches[:] = [launch._replace(pdl="early") for launch in launches]
        elif len(launches) > 1 and target.dependent_launch:
            launches[:-1] = [
                x if i in self._holding else x._replace(pdl="release") for i, x in enumerate(launches[:-1])
            ]
        return new_record(Plan, (self._buffers, self._bounds, launches, results, self._random_words, awaited))
