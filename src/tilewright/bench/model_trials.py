"""What the model benchmarks share: the ways to run a model, and the check of its result."""

from __future__ import annotations

import copy
import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tilewright.bench import runner
from tilewright.bench.runner import Row
from tilewright.compat import tree_leaves
from tilewright.core.policy import Mode
from tilewright.runtime.report import report
from tilewright.runtime.switch import enabled

Way = Literal["enable", "patch and enable", "batch-invariant"]
# Each row's name, and what measures it. A row is measured before the next is asked for.
Trials = Iterator[tuple[str, Callable[[], Row]]]

_BF16_EPS = 2**-7  # stock's error in a single number, such as a loss, may be zero by chance
_NORM_TOLERANCE = 0.05


@dataclass(frozen=True)
class Bench:
    group: str
    mode: Mode = "fast"
    peers: Sequence[str] = ()
    device: str = "cuda"
    tiny: bool = False  # small enough for the interpreter

    def size(self, full: int, tiny: int) -> int:
        return tiny if self.tiny else full

    @contextmanager
    def ours(self, model: Any, way: Way) -> Iterator[None]:
        from tilewright.models.patch import patch  # transformers is optional

        changes = None if way == "enable" else patch(model)
        try:
            with enabled(self.mode, batch_invariant=way == "batch-invariant", device=self.device):
                yield
        finally:
            if changes:
                changes.undo()

    def check(self, name: str, model: Any, run: Callable[[Any], Any], way: Way) -> Reference:
        """Raises unless `run(model)` is about as accurate with our kernels as without."""
        reference = Reference(run(model), in_float32(model, run))
        with self.ours(model, way):
            report(reset=True)
            reference.check(name, run(model))
            if not report().ran:
                raise RuntimeError(f"{name} ran none of our kernels")
        return reference


class Reference(NamedTuple):
    stock: Any
    float32: Any

    def check(self, name: str, actual: Any) -> None:
        """Allows twice stock's error. Noise barely moves a norm, so comparing those catches a wrong scale under it."""
        for ours, stock, exact in zip(*map(tree_leaves, (actual, self.stock, self.float32)), strict=True):
            size = exact.norm()
            error, stock_error = (((x.float() - exact).norm() / size).item() for x in (ours, stock))
            drift, stock_drift = (abs(x.float().norm() / size - 1).item() for x in (ours, stock))
            if not (error <= 2 * stock_error + _BF16_EPS and drift <= 2 * stock_drift + _NORM_TOLERANCE):
                errors = f"{error:.1%}, and stock's by {stock_error:.1%}"
                raise runner.WrongResult(f"{name}: our result of {list(exact.shape)} differs from float32 by {errors}")


def in_float32(model: Any, run: Callable[[Any], Any]) -> Any:
    """`run` on a float32 copy of the model."""
    twin = copy.deepcopy(model).float()
    twin.set_experts_implementation("eager")
    if twin.training and twin.supports_gradient_checkpointing:  # float32 attention would keep every layer's scores
        twin.gradient_checkpointing_enable()
    result = run(twin)
    del twin
    gc.collect()  # or the copy could count in a peak of memory
    return result
