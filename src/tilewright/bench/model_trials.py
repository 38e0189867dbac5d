"""What the model benchmarks share: the ways to run a model, and the check of its result."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor
from torch.utils._pytree import tree_leaves

from tilewright.bench import runner
from tilewright.bench.runner import Row
from tilewright.core.policy import Mode
from tilewright.runtime.report import report
from tilewright.runtime.switch import enabled

Way = Literal["enable", "patch and enable", "batch-invariant"]
# Each row's name, and what measures it. A row is measured before the next is asked for.
Trials = Iterator[tuple[str, Callable[[], Row]]]

# Of a result's norm. Rounding in bf16 grows with depth, and sends some tokens to other experts. A fault gives about 1.
_TOLERANCE = 0.3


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

    def check(self, name: str, result: Callable[[], Any], ours: AbstractContextManager[Any]) -> Any:
        """Stock's result, once ours has matched it."""
        expected = result()
        with ours:
            report(reset=True)
            compare(name, result(), expected)
            if not report().ran:
                raise RuntimeError(f"{name} ran none of our kernels")
        return expected


def compare(name: str, actual: Any, expected: Any) -> None:
    """A single number, which is a loss, is held closer than a tensor."""
    got: Tensor
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        error = ((got.float() - wanted.float()).norm() / wanted.float().norm()).item()
        if not error <= (_TOLERANCE if wanted.ndim else 0.01):
            raise runner.WrongResult(f"{name} differs from stock by {error:.1%}, in a result of {list(wanted.shape)}")
